trainer:
  max_epochs: 10
model:
  network: resnet18.a1_in1k
  pretrained: true
data:
  batch_size: 32
  crop_scale: [0.25, 1.0]
  channels_last: true
