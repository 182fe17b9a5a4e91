trainer:
  max_epochs: 8
model:
  label_smoothing: 0.2
data:
  batch_size: 256
  channels_last: true
  crop_padding: 2
  padding_mode: reflect
  alternate_flip: true
