trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  model: google/siglip-base-patch16-224
data:
  processor: same-as-model
  batch_size: 32
