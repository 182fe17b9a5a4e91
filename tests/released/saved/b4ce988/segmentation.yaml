# lightning.pytorch==2.6.6
# What this run used. Give this file as --config to repeat the run.
# These followed from the options, the data and the machine:
#   devices: 1
#   model.lr: 0.001
#   data.classes: ["0", "1", "2"]
#   data.channels: 3
#   data.seed: 5
#   mean: [0.3234377127587146, 0.3257291241149238, 0.24713371459694988]
#   std: [0.26491996016136443, 0.2706571612322591, 0.14600802776329508]
seed_everything: 5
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
  network: segformer/
  pretrained: false
  lr: null
  weight_decay: 0.01
  warmup: 0.05
  weighted_loss: false
data:
  root: scenes
  masks: null
  image_size: 32
  ignore_index: -100
  batch_size: 6
  classes: null
  crop_scale:
  - 0.5
  - 1.0
  image_column: null
  label_column: null
  run_order: null
  thresholds: null
  val: null
  test: null
  predict: null
  group_by: null
  clean: true
  channels: null
  value_range: null
  storage: auto
  max_size: null
  jpeg_quality: 93
  normalize: dataset
  crop: true
  flip: true
  transform: null
  eval_transform: null
  channels_last: true
  balance: none
  mixup: 0.0
  cutmix: 0.0
  augment: null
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
