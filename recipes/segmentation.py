"""Train a segmentation model on images with masks, and write the masks that it predicts.

python recipes/segmentation.py fit --data.root cells/
python recipes/segmentation.py predict --ckpt_path FILE --data.root new_images/ --out masks/
"""

from datamodules import SegmentationDataModule
from recipes.command_line.cli import run
from recipes.segmenter import Segmenter

if __name__ == "__main__":
    run(Segmenter, SegmentationDataModule, __file__)
