"""Photos with planted faults. Each folder is made once and then reused."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

PHOTOS_PER_FAULT = 50


class Fault(NamedTuple):
    """`clear` faults are plain at a glance. The others are borderline, and are not scored."""

    kind: str
    name: str
    clear: bool
    plant: object
    quality: int = 90


def _mapped(change):
    def plant(image, rng):
        values = change(np.asarray(image, np.float32), rng)
        return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))

    return plant


def defocus(share):
    return lambda image, rng: image.filter(ImageFilter.GaussianBlur(share * min(image.size)))


def shake(share):
    def change(values, rng):
        length = round(share * min(values.shape[:2])) | 1
        line = np.zeros((length, length), np.float32)
        line[length // 2] = 1
        turn = cv2.getRotationMatrix2D((length // 2, length // 2), rng.uniform(0, 180), 1)
        line = cv2.warpAffine(line, turn, line.shape)
        return cv2.filter2D(values, -1, line / line.sum())

    return _mapped(change)


def grain(sigma):
    return _mapped(lambda values, rng: values + rng.normal(0, sigma, values.shape))


def speckle(share):
    def change(values, rng):
        draws = rng.random((*values.shape[:2], 1))
        return np.where(draws < share, 255.0 * (draws < share / 2), values)

    return _mapped(change)


def levels(gain, offset=0):
    return _mapped(lambda values, rng: gain * values + offset)


def flat(contrast, sigma):
    def change(values, rng):
        return rng.uniform(0, 250, 3) + contrast * values + rng.normal(0, sigma, values.shape)

    return _mapped(change)


def scaled(image, factor):
    return image.resize([round(side * factor) for side in image.size], Image.Resampling.LANCZOS)


def shrink(side):
    return lambda image, rng: scaled(image, side / min(image.size))


def strip(ratio):
    def plant(image, rng):
        width, height = image.size
        wide = width >= height
        return image.crop((0, 0, width, width / ratio) if wide else (0, 0, height / ratio, height))

    return plant


def trim(left, top, right, bottom):
    def plant(image, rng):
        width, height = image.size
        return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))

    return plant


def repost(image, rng):
    cropped = trim(*rng.uniform(0, 0.05, 4))(image, rng)
    return ImageEnhance.Brightness(scaled(cropped, 0.7)).enhance(1.15)


def turn(image, rng):
    return image.transpose(Image.Transpose(rng.integers(len(Image.Transpose))))


FAULTS = [
    Fault("low_resolution", "128 px", False, shrink(128)),
    Fault("low_resolution", "64 px", True, shrink(64)),
    Fault("low_resolution", "32 px", True, shrink(32)),
    Fault("blurry", "defocus 0.4%", False, defocus(0.004)),
    Fault("blurry", "defocus 0.8%", True, defocus(0.008)),
    Fault("blurry", "defocus 1.6%", True, defocus(0.016)),
    Fault("blurry", "shake 3%", False, shake(0.03)),
    Fault("blurry", "shake 8%", True, shake(0.08)),
    Fault("noisy", "sigma 10", False, grain(10)),
    Fault("noisy", "sigma 25", True, grain(25)),
    Fault("noisy", "sigma 50", True, grain(50)),
    Fault("noisy", "speckle 5%", True, speckle(0.05)),
    Fault("overexposed", "gain 2", False, levels(2)),
    Fault("overexposed", "gain 4", True, levels(4)),
    Fault("overexposed", "gain 4, offset 130", True, levels(4, 130)),
    Fault("overexposed", "offset 160", True, levels(1, 160)),
    Fault("overexposed", "washed out", True, levels(0.25, 191)),
    Fault("dark", "gain 0.4", False, levels(0.4)),
    Fault("dark", "gain 0.2", True, levels(0.2)),
    Fault("dark", "gain 0.08", True, levels(0.08)),
    Fault("blank", "4% contrast", False, flat(0.04, 0)),
    Fault("blank", "flat with grain", True, flat(0, 3)),
    Fault("blank", "flat", True, flat(0, 0)),
    Fault("odd_aspect_ratio", "2.5 to 1", False, strip(2.5)),
    Fault("odd_aspect_ratio", "4 to 1", True, strip(4)),
    Fault("odd_aspect_ratio", "8 to 1", True, strip(8)),
]
COPIES = [
    Fault("near_duplicate", "half size", True, lambda image, rng: scaled(image, 0.5)),
    Fault("near_duplicate", "JPEG quality 30", True, lambda image, rng: image, 30),
    Fault("near_duplicate", "gain 1.3", True, levels(1.3)),
    Fault("near_duplicate", "5% off each side", True, trim(0.05, 0.05, 0.05, 0.05)),
    Fault("near_duplicate", "8% off two sides", True, trim(0.08, 0.08, 0, 0)),
    Fault("near_duplicate", "cropped, resized and brightened", True, repost),
    Fault("near_duplicate", "mirrored or turned", True, turn),
    Fault("near_duplicate", "grey", True, lambda image, rng: image.convert("L")),
    Fault("near_duplicate", "10% off each side", False, trim(0.1, 0.1, 0.1, 0.1)),
]


def distinct(source):
    photos = sorted(Path(source).glob("*/*.jpg"))
    return list({path.read_bytes(): path for path in photos}.values())


def halves(source):
    """The photos to set thresholds on, and those to report on."""
    photos = distinct(source)
    return photos[::2], photos[1::2]


def planted(photos, faults, folder, reuse_photos=True):
    """A folder of the photos, in "untouched", and a numbered subfolder for each fault."""
    done = folder.with_suffix(".done")
    if done.exists():
        return folder
    rng = np.random.default_rng(0)
    (folder / "untouched").mkdir(parents=True, exist_ok=True)
    for path in photos:
        (folder / "untouched" / path.name).write_bytes(path.read_bytes())
    shares = np.array_split(rng.permutation(len(photos)), len(faults))
    for number, (fault, share) in enumerate(zip(faults, shares, strict=True)):
        (folder / str(number)).mkdir(exist_ok=True)
        for pick in rng.permutation(len(photos))[:PHOTOS_PER_FAULT] if reuse_photos else share:
            with Image.open(photos[pick]) as photo:
                image = fault.plant(photo.convert("RGB"), rng)
            image.save(folder / str(number) / photos[pick].name, quality=fault.quality)
    done.touch()
    return folder


def many_sketches(source, work, count, look):
    """Hashes and sketches of small images, each a blend of two random parts of the photos.

    Returns them with the rows of the planted pairs, and those of the images that are all alike.
    """
    paths = [Path(work) / f"{name}-{count}.npy" for name in ("hashes", "sketches")]
    share = count // 100
    if not paths[1].exists():
        rng = np.random.default_rng(0)
        photos = [cv2.imread(str(path)) for path in distinct(source)]
        photos = [cv2.resize(photo, (160, 160), interpolation=cv2.INTER_AREA) for photo in photos]

        def blend():
            one, other = (
                photos[int(pick * len(photos))][int(top * 120) :, int(left * 120) :][:40, :40]
                for pick, top, left in rng.random((2, 3)).tolist()
            )
            return cv2.addWeighted(one, 0.5, other, 0.5, 0)

        def edited(image):
            top, left, bottom, right = rng.integers(0, 3, 4)
            return cv2.convertScaleAbs(image[top : 40 - bottom, left : 40 - right], None, 1.1)

        common, originals = blend(), [blend() for _ in range(share)]
        planted = originals + [edited(image) for image in originals]
        planted += [
            edited(cv2.add(common, rng.integers(0, 6, common.shape, np.uint8))) for _ in originals
        ]
        arrays = [np.empty((count, *array.shape), array.dtype) for array in look(common)]
        for row in range(count):
            arrays[0][row], arrays[1][row] = look(planted[row] if row < len(planted) else blend())
        for path, array in zip(paths, arrays, strict=True):
            np.save(path, array)
    rows = np.arange(3 * share).reshape(3, share)
    return *map(np.load, paths), rows[:2], rows[2]
