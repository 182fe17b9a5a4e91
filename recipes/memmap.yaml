trainer:
  max_epochs: 10
data:
  batch_size: 256
  normalize: standard
