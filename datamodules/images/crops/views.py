"""The arguments for how an image is cropped, and how often and in how many views it is shown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, get_args

from augment import Augmentation, Compose
from augment.checks import as_list
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images import folder_arguments
from datamodules.images.crops.source import Interpolation, View
from datamodules.images.pipeline import ImagePipeline, image_shape
from datamodules.loading.augmented import ViewsSource
from datamodules.loading.source import Source
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Batches
from datamodules.preparing.settings import Settings

DEFAULT_VIEW = {"crop_pct": 1.0, "interpolation": "bilinear"}


@dataclass(frozen=True)
class ViewSettings:
    """One entry of `views`. A dict with these keys does as well.

    Args:
        size: The side of a square, or height and width. By default `image_size`.
        crop_scale: The least and the greatest share of the area. By default the DataModule's.
        augment: Batch augmentations of this view alone, which come before the DataModule's.
        count: How many such views to draw.
    """

    size: int | tuple[int, int] | None = None
    crop_scale: tuple[float, float] | None = None
    augment: list[Augmentation] | None = None
    count: int = 1


class ViewArguments(ArgumentGroup):
    """The arguments of DataModules that crop photos for a classifier or an encoder.

    Args:
        crop_pct: The share of each side that the evaluation view keeps, as in timm. By default
            that of a loaded checkpoint, else 1.
        interpolation: The filter of all crops, "bilinear" or "bicubic". By default that of a
            loaded checkpoint, else "bilinear".
        repeats: Show each training image so many times in a row, each with its own draws. An
            epoch has that many times the steps.
        views: Make the training `x` a list of so many views of the same images. Or a list with a
            dict for each view, of `size`, `crop_scale`, `augment` and `count`.
    """

    _: KW_ONLY
    crop_pct: float | None = None
    interpolation: Interpolation | None = None
    repeats: int = 1
    views: int | list[ViewSettings] | None = None


class Views:
    """`ViewArguments`, checked, and the batches that follow from them.

    Attributes:
        chosen: The metadata that the user gave, which overrules a checkpoint's.
        each: The settings of each training view. It is empty if `x` is one tensor.
    """

    def __init__(self, given: ViewArguments, crop_scale: Any, pipeline: ImagePipeline) -> None:
        self.pipeline, self.crop_scale = pipeline, folder_arguments.crop_scale(crop_scale)
        self.chosen: dict[str, Any] = {}
        if given.crop_pct is not None:
            checks.number("crop_pct", given.crop_pct, least=0.01, most=1)
            self.chosen["crop_pct"] = float(given.crop_pct)
        if given.interpolation is not None:
            checks.one_of("interpolation", given.interpolation, get_args(Interpolation))
            self.chosen["interpolation"] = given.interpolation
        self.repeats = checks.whole_number("repeats", given.repeats)
        self.each = [view for view in _listed(given.views) for _ in range(view.count)]

    @property
    def longest_side(self) -> int:
        """Of the views that have a size of their own, or 0."""
        return max((max(as_list(view.size)) for view in self.each if view.size), default=0)

    def check_settings(self, settings: Settings) -> None:
        own = [operation for view in self.each for operation in view.augment or ()]
        self.pipeline.check_augmentations(own)
        if self.each and any(op.mixes_labels for op in [*own, *settings.classes.operations]):
            raise DataError(
                "views cannot go with mixup, cutmix or other mixing, since each view would need "
                "labels of its own. Leave one of them out."
            )
        has_transform = self.pipeline.transform is not None
        for view in self.each:
            if has_transform and (view.size or view.crop_scale):
                raise DataError(
                    "transform replaces the crop, so views cannot have a size or a crop_scale. "
                    "Give views a number, or leave transform out."
                )
            if view.crop_scale and not self.pipeline.crop:
                raise DataError("views has a crop_scale, but crop=False. Leave one of them out.")

    def view(self, metadata: Mapping[str, Any], training: bool) -> View:
        """The view of a split, where `views` does not say otherwise."""
        return View(
            image_shape(metadata),
            metadata["resize"],
            self.crop_scale if training and self.pipeline.crop else None,
            training and self.pipeline.flip,
            metadata["crop_pct"],
            metadata["interpolation"],
        )

    def for_training(
        self, batches: Batches, usual: View, crops: Callable[[View], Source]
    ) -> Batches:
        """`batches` of the `usual` view, with repeats and views. `crops` reads any other view."""
        if not self.each:
            return replace(batches, repeats=self.repeats)
        assert isinstance(batches.source, Source)
        sources = []
        for settings in self.each:
            height, width = as_list(settings.size or usual.shape[1:])
            shape = usual.shape[0], height, width
            view = replace(usual, shape=shape, crop_scale=settings.crop_scale or usual.crop_scale)
            source = batches.source if view == usual else crops(view)
            area = height * width / (usual.shape[1] * usual.shape[2])
            source.row_bytes = round(batches.source.row_bytes * area)
            sources.append(source)
        operations = [Compose(settings.augment or []) for settings in self.each]
        return replace(batches, source=ViewsSource(sources, operations), repeats=self.repeats)


def _listed(views: Any) -> Sequence[ViewSettings]:
    if views is None:
        return []
    if isinstance(views, list | tuple) and views:
        return [_checked(f"views[{place}]", view) for place, view in enumerate(views)]
    return [ViewSettings(count=checks.whole_number("views, if not a list of settings,", views))]


def _checked(name: str, view: Any) -> ViewSettings:
    keys = [field.name for field in fields(ViewSettings)]
    if isinstance(view, Mapping) and all(key in keys for key in view):
        view = ViewSettings(**view)
    if not isinstance(view, ViewSettings):
        raise DataError(f"{name} must be a dict with any of the keys {keys}, not {view!r:.200}.")
    operations = [] if view.augment is None else as_list(view.augment)
    if not all(isinstance(operation, Augmentation) for operation in operations):
        raise DataError(
            f"augment of {name} takes batch augmentations from the `augment` package, not "
            f"{view.augment!r:.200}."
        )
    try:
        size = folder_arguments.height_and_width(view.size)
        scale = None if view.crop_scale is None else folder_arguments.crop_scale(view.crop_scale)
    except DataError as error:
        raise DataError(f"In {name}, {str(error).replace('image_size', 'size')}") from None
    return ViewSettings(size, scale, operations, checks.whole_number(f"{name}'s count", view.count))
