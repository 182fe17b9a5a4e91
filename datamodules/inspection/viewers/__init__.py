"""How each kind of data is handed to a scorer and drawn on the page."""

from datamodules.base import BaseDataModule
from datamodules.image_base import ImageDataModule
from datamodules.inspection.viewers.arrays import ArrayViewer, DatasetViewer
from datamodules.inspection.viewers.images import ImageViewer
from datamodules.inspection.viewers.text import TextViewer
from datamodules.inspection.viewers.viewer import Viewer
from datamodules.memmap import MemmapDataModule
from datamodules.preparing.split_data import Splits
from datamodules.text_base import TextDataModule


def viewer_for(datamodule: BaseDataModule, parts: Splits) -> Viewer:
    """`parts` are the items as `_open` gave them."""
    if isinstance(datamodule, ImageDataModule):
        return ImageViewer(datamodule, parts)
    if isinstance(datamodule, TextDataModule):
        return TextViewer(datamodule, parts)
    if isinstance(datamodule, MemmapDataModule):
        return ArrayViewer(datamodule, parts)
    if hasattr(datamodule, "datasets"):
        return DatasetViewer(datamodule, parts)
    return Viewer(datamodule, parts)
