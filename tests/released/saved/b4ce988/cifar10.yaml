# lightning.pytorch==2.6.6
# What this run used. Give this file as --config to repeat the run.
# These followed from the options, the data and the machine:
#   devices: 1
#   data.seed: 0
#   mean: [0.5038868464052287, 0.5027522467320261, 0.5024832346132897]
#   std: [0.2886642279053353, 0.2891841755241887, 0.28840369027497625]
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: 32-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  network: small
  pretrained: false
  widths:
  - 4
  - 4
  - 4
  lr: 0.01
  weight_decay: 0.05
  warmup: 0.05
  decay: cosine
  label_smoothing: 0.2
  weighted_loss: false
  tta: none
  ema: 0.0
  drop_path: 0.0
data:
  data_dir: cifar
  batch_size: 8
  crop_padding: 2
  padding_mode: reflect
  alternate_flip: true
  download: false
  normalize: dataset
  crop: true
  flip: true
  transform: null
  eval_transform: null
  channels_last: true
  thresholds: null
  label_model: null
  balance: none
  mixup: 0.0
  cutmix: 0.0
  augment:
  - class_path: augment.Cutout
    init_args:
      size: 0.5
      fill: 0.0
      p: 1.0
  mix_off_epochs: 0
  seed: null
  val_split: null
  split_seed: 0
  fold: null
  num_folds: null
  subset: null
  shuffle: true
  drop_last: false
  num_workers: null
  prefetch_factor: null
  pin_memory: null
  persistent_workers: null
  worker_type: auto
  drop: []
  exclude: []
  ignore: []
  scorers: null
  cache_dir: null
  local_cache_size: null
  storage_options: null
  device: null
  accumulate: 1
effective_batch_size: null
lr_scaling: none
lr_batch_size: null
checkpoint_minutes: 5.0
weights_only: null
ckpt_path: null
