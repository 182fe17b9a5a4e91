"""Checks a detection data set before any training, and writes a report with its boxes drawn."""

from datamodules import DetectionDataModule
from recipes import sample_data

if __name__ == "__main__":
    root = sample_data.boxes("boxes")  # Put the path of your own COCO, YOLO or VOC folder here.
    dm = DetectionDataModule(root, image_size=128, batch_size=4)
    dm.inspect("report")

    images, targets = next(iter(dm.val_dataloader()))
    print("Images:", tuple(images.shape))
    for box, label in zip(targets[0]["boxes"], targets[0]["labels"], strict=True):
        print(dm.classes[label], box.round().tolist())
