# 94% test accuracy, with test-time augmentation, after Keller Jordan's airbench (arXiv 2404.00498).
# python recipes/cifar10.py fit --config recipes/cifar10_94.yaml
trainer:
  max_epochs: 11
  benchmark: true
  log_every_n_steps: 25
model:
  widths: [64, 256, 256]
  lr: 0.24
  warmup: 0.02
  decay: linear
  tta: shift
data:
  batch_size: 2000
  val_split: 0
