"""What models ask of every DataModule of images."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from datamodules.images.pipeline import image_shape
from datamodules.preparing.arguments import in_use

if TYPE_CHECKING:
    import pyarrow as pa


class PixelProperties:
    """Goes after `BaseDataModule` among a DataModule's base classes."""

    @property
    @abstractmethod
    def model_metadata(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def statistics(self) -> dict[str, Any]: ...

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the built-in view."""
        return image_shape(self.model_metadata)

    @property
    def in_channels(self) -> int:
        return self.image_shape[0]

    @property
    def mean(self) -> tuple[float, ...]:
        """What is subtracted from each channel, on the 0 to 1 scale."""
        return tuple(self.statistics["mean"])

    @property
    def std(self) -> tuple[float, ...]:
        """What each channel is then divided by."""
        return tuple(self.statistics["std"])


class ImageProperties(PixelProperties):
    """Those of DataModules that read photos into a table of samples."""

    _data_state: Any

    def to_table(self) -> "pa.Table":
        """The samples as they were understood, in an Arrow table that can be given as `root`.

        It has the columns `image`, those of the target, `split`, and `dropped`, which gives the
        reason for an image without a split. `group` and `fold` are there if the data has them.
        """
        from datamodules.images.kind import to_table

        return to_table(self._data_state.prepared_for("train"))

    @in_use("image_size")
    def _image_size(self) -> int | tuple[int, int]:
        _, height, width = self.image_shape
        return height if height == width else (height, width)

    @in_use("channels")
    def _channels(self) -> int:
        return self.in_channels

    @in_use("resize")
    def _resize(self) -> str:
        return self.model_metadata["resize"]

    @in_use("crop_pct")
    def _crop_pct(self) -> float:
        return self.model_metadata["crop_pct"]

    @in_use("interpolation")
    def _interpolation(self) -> str:
        return self.model_metadata["interpolation"]
