"""Fine-tune a pretrained timm model on a folder of images, and predict with the result.

python recipes/image_folder.py fit --data.root photos/
python recipes/image_folder.py predict --ckpt_path FILE --data.root new_photos/
python recipes/image_folder.py export --out exported/
"""

import sys
from pathlib import Path

from datamodules import ImageFolderDataModule
from recipes.command_line import export
from recipes.command_line.cli import run
from recipes.image_classifier import ImageClassifier

if __name__ == "__main__":
    defaults = Path(__file__).with_suffix(".yaml")
    if sys.argv[1:2] == ["export"]:
        export.main(sys.argv[2:])
    else:
        run(ImageClassifier, ImageFolderDataModule, defaults, use_newest_checkpoint=True)
