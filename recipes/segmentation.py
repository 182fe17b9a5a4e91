"""Train a segmentation model on images with masks, and write the masks that it predicts.

python recipes/segmentation.py fit --data.root cells/
python recipes/segmentation.py predict --ckpt_path FILE --data.root new_images/ --out masks/
"""

from pathlib import Path

from datamodules import SegmentationDataModule
from recipes.command_line.cli import run
from recipes.segmenter import Segmenter

if __name__ == "__main__":
    defaults = Path(__file__).with_suffix(".yaml")
    run(Segmenter, SegmentationDataModule, defaults, use_newest_checkpoint=True)
