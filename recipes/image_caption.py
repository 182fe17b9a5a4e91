"""Fine-tune SigLIP: `python recipes/image_caption.py fit --data.root photos/`."""

from pathlib import Path

from datamodules import ImageCaptionDataModule
from recipes.command_line.cli import RecipeCLI, run
from recipes.image_text import ImageTextModel

DEFAULTS = Path(__file__).with_suffix(".yaml")
SAME_AS_MODEL = "same-as-model"


class CaptionCLI(RecipeCLI):
    """The processor follows `--model.model`, unless one is named."""

    def before_instantiate_classes(self) -> None:
        settings = self.config[self.subcommand]
        if settings.data.processor == SAME_AS_MODEL:
            settings.data.processor = settings.model["model"]


if __name__ == "__main__":
    run(
        ImageTextModel, ImageCaptionDataModule, DEFAULTS, use_newest_checkpoint=True, cli=CaptionCLI
    )
