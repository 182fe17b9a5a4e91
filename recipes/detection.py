"""Train a detector on images with boxes, and write the boxes that it predicts as COCO JSON.

python recipes/detection.py fit --data.root cells/
python recipes/detection.py predict --ckpt_path FILE --data.root new_images/ --out boxes.json
"""

from datamodules import DetectionDataModule
from recipes.command_line.cli import run
from recipes.detector import Detector

if __name__ == "__main__":
    run(Detector, DetectionDataModule, __file__)
