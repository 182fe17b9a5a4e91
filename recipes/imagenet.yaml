# A ResNet-50 from scratch, on a folder with train/ and val/:
#   python recipes/image_folder.py fit --config recipes/imagenet.yaml --data.root imagenet/
effective_batch_size: 1024
trainer:
  # With repeats, an epoch shows each image three times, so this is the work of 300 plain epochs.
  max_epochs: 100
  gradient_clip_val: 5.0
model:
  network: resnet50
  pretrained: false
  lr: 0.002
  weight_decay: 0.05
  warmup: 0.02
  label_smoothing: 0.1
  drop_path: 0.05
  ema: 0.9998
data:
  batch_size: 128
  image_size: 224
  max_size: 320
  normalize: imagenet
  crop_scale: [0.08, 1.0]
  crop_pct: 0.95
  interpolation: bicubic
  repeats: 3
  mixup: 0.2
  cutmix: 1.0
  augment:
    - class_path: augment.RandAugment
    - class_path: augment.RandomErasing
  drop_last: true
  channels_last: true
