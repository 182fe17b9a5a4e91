trainer:
  max_epochs: 5
model:
  network: lraspp_mobilenet_v3_large
data:
  image_size: 256
  batch_size: 8
  crop_scale: [0.5, 1.0]
  channels_last: true
