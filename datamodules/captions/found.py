"""Captions as they were read, before any image is decoded."""

from dataclasses import dataclass, field

from datamodules.images.listing.listing import Listing


@dataclass(frozen=True)
class CaptionOptions:
    """The arguments of `ImageCaptionDataModule` that say how to read captions."""

    image_column: str | None
    caption_column: str | list[str] | None
    split_lines: bool
    group_by: str | None


@dataclass
class FoundCaptions:
    """A listing, with the captions of each of its rows.

    Attributes:
        unreadable: For each image whose caption file cannot be read, the reason.
        from_table: A table may list only some of the images on purpose.
    """

    listing: Listing
    by_image: list[list[str]] = field(init=False)
    unreadable: dict[int, str] = field(default_factory=dict)
    from_table: bool = False

    def __post_init__(self) -> None:
        self.by_image = [[] for _ in self.listing.splits]
