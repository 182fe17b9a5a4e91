"""Fine-tune SigLIP: `python recipes/image_caption.py fit --data.root photos/`."""

from datamodules import ImageCaptionDataModule
from recipes.command_line.cli import SAME_AS_MODEL, RecipeCLI, run
from recipes.image_text import ImageTextModel


class CaptionCLI(RecipeCLI):
    """The processor follows `--model.model`, unless one is named."""

    def before_instantiate_classes(self) -> None:
        if self.config.data.processor == SAME_AS_MODEL:
            self.config.data.processor = self.config.model.model


if __name__ == "__main__":
    run(ImageTextModel, ImageCaptionDataModule, __file__, cli=CaptionCLI)
