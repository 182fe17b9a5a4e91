# Over 90% test accuracy in a few minutes on a CPU. For 94%, add --config recipes/cifar10_94.yaml.
trainer:
  max_epochs: 10
model:
  label_smoothing: 0.2
data:
  batch_size: 256
  channels_last: true
  crop_padding: 2
  padding_mode: reflect
  alternate_flip: true
