"""Fine-tune a pretrained timm model on a folder of images, and predict with the result.

python recipes/image_folder.py fit --data.root photos/
python recipes/image_folder.py predict --ckpt_path FILE --data.root new_photos/
python recipes/image_folder.py export --out exported/
"""

import sys

from datamodules import ImageFolderDataModule
from recipes.command import main
from recipes.command_line.cli import RecipeCLI, run
from recipes.image_classifier import ImageClassifier


class ImageFolderCLI(RecipeCLI):
    def before_instantiate_classes(self) -> None:
        """The recipe's own `crop_scale` is no request to crop the images of a regression."""
        data, is_typed = self.config.data, "data.crop_scale" in self.given.values
        if data.task == "regression" and data.crop is None and not (is_typed or self.checkpoint):
            data.crop = False


if __name__ == "__main__":
    if sys.argv[1:2] == ["export"]:
        main()
    else:
        run(ImageClassifier, ImageFolderDataModule, __file__, cli=ImageFolderCLI)
