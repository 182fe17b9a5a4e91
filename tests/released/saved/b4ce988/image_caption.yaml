# lightning.pytorch==2.6.6
# What this run used. Give this file as --config to repeat the run.
# These followed from the options, the data and the machine:
#   devices: 1
#   data.image_size: 16
#   data.resize: "stretch"
#   data.crop_pct: 1.0
#   data.interpolation: "bicubic"
#   data.channels: 3
#   data.seed: 5
#   mean: [0.5, 0.5, 0.5]
#   std: [0.5, 0.5, 0.5]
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
  log_every_n_steps: 5
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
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
  model: siglip
  lr: 0.003
  weight_decay: 0.0
  warmup: 0.1
  freeze_images: false
data:
  root: captioned
  captions: null
  processor: siglip
  buckets: null
  image_size: null
  batch_size: 6
  image_column: null
  caption_column: null
  split_lines: true
  max_length: null
  crop_scale:
  - 0.9
  - 1.0
  resize: null
  crop_pct: null
  interpolation: null
  normalize: null
  flip: false
  thresholds: null
  label_model: null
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
  crop: true
  transform: null
  eval_transform: null
  channels_last: false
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
