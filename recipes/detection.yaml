trainer:
  max_epochs: 12
model:
  network: fasterrcnn_mobilenet_v3_large_fpn
data:
  target_format: torchvision
  image_size: 512
  batch_size: 4
