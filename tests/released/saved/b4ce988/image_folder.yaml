# lightning.pytorch==2.6.6
# What this run used. Give this file as --config to repeat the run.
# These followed from the options, the data and the machine:
#   devices: 1
#   data.crop: true
#   data.flip: true
#   data.resize: "crop"
#   data.channels: 3
#   data.classes: ["cat", "dog"]
#   data.task: "classification"
#   data.crop_pct: 1.0
#   data.interpolation: "bilinear"
#   data.seed: 0
#   mean: [0.4968137254901961, 0.5061909949164851, 0.5078885257806826]
#   std: [0.2857406852487593, 0.28850946011571693, 0.2910363554844158]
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
  label_smoothing: 0.1
  weighted_loss: false
  tta: none
  ema: 0.0
  drop_path: 0.0
data:
  root: photos
  labels: null
  image_size: 24
  batch_size: 6
  predict_split: null
  crop: null
  flip: null
  crop_scale:
  - 0.25
  - 1.0
  resize: null
  channels: null
  full_depth: null
  classes: null
  image_column: null
  label_column: null
  label_separator: null
  label_pattern: null
  task: null
  extras: null
  fold_column: null
  hold_out: null
  crop_pct: null
  interpolation: null
  repeats: 1
  views: null
  val: null
  test: null
  predict: null
  group_by: null
  clean: true
  value_range: null
  storage: auto
  max_size: null
  jpeg_quality: 93
  normalize: dataset
  transform: null
  eval_transform: null
  channels_last: true
  thresholds: null
  label_model: null
  balance: oversample
  mixup: 0.2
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
