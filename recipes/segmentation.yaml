trainer:
  max_epochs: 12
model:
  network: segformer
data:
  image_size: 128
  batch_size: 8
  crop_scale: [0.5, 1.0]
  channels_last: true
