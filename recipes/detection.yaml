trainer:
  max_epochs: 6
model:
  network: resnet18.a1_in1k
  pretrained: true
  lr: 0.001
data:
  target_format: torchvision
  image_size: 192
  batch_size: 4
