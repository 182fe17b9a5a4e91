"""Draws docs/augmentations.png: every augmentation on pictures that this script paints.

python docs/draw_augmentations.py
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import augment as A

SIDE, GAP, TITLE_HEIGHT, CAPTION_HEIGHT = 104, 6, 22, 16
CLASSES = ["house", "boat", "tree", "fish"]
PANELS = {
    "Original": A.Compose([]),
    "Crop(padding=16)": A.Crop(padding=16),
    'Crop(padding=16, padding_mode="reflect")': A.Crop(padding=16, padding_mode="reflect"),
    "Flip()": A.Flip(),
    "Rotate(30)": A.Rotate(30),
    "Affine(15, translate=0.1, scale=0.3, shear=20)": A.Affine(15, 0.1, 0.3, 20),
    "Brightness(0.6)": A.Brightness(0.6),
    "Contrast(0.8)": A.Contrast(0.8),
    "Saturation(1.0)": A.Saturation(1.0),
    "ColorJitter()": A.ColorJitter(),
    "Hue(0.3)": A.Hue(0.3),
    "Grayscale(0.5)": A.Grayscale(0.5),
    "Solarize(p=0.5)": A.Solarize(p=0.5),
    "GaussianBlur(sigma=(1, 4))": A.GaussianBlur(sigma=(1, 4)),
    "RandomErasing(1)": A.RandomErasing(1),
    "Cutout(0.4)": A.Cutout(0.4),
    "TrivialAugment()": A.TrivialAugment(),
    "RandAugment()": A.RandAugment(),
    "AutoAugment()": A.AutoAugment(),
    'AutoAugment("3a")': A.AutoAugment("3a"),
    "MixUp(2.0)": A.MixUp(2.0),
    "CutMix()": A.CutMix(),
    "Mosaic()": A.Mosaic(),
    "Compose([Flip(), Rotate(), CutMix()])": A.Compose([A.Flip(), A.Rotate(), A.CutMix()]),
}


def paint(name: str) -> Image.Image:
    """A lopsided picture, so that flips and turns show."""
    sky = {"house": "#9cc9ec", "boat": "#f2c894", "tree": "#d5e6c3", "fish": "#2f6f9f"}[name]
    image = Image.new("RGB", (400, 400), sky)
    pen = ImageDraw.Draw(image)
    if name == "house":
        pen.rectangle((0, 310, 400, 400), "#6a9f55")
        pen.ellipse((20, 20, 100, 100), "#f7dc58")
        pen.rectangle((130, 180, 330, 340), "#eadfc8")
        pen.polygon([(105, 180), (230, 75), (355, 180)], "#b8483a")
        pen.rectangle((155, 245, 205, 340), "#6b4430")
        pen.rectangle((245, 215, 300, 270), "#4d84b8")
    elif name == "boat":
        pen.rectangle((0, 280, 400, 400), "#3b7d94")
        pen.polygon([(60, 260), (350, 260), (290, 325), (95, 325)], "#7a3f2c")
        pen.rectangle((150, 50, 160, 260), "#3a2a20")
        pen.polygon([(166, 60), (320, 240), (166, 240)], "#fbf7ee")
        pen.polygon([(150, 50), (95, 68), (150, 86)], "#d23b3b")
    elif name == "tree":
        pen.polygon([(0, 300), (400, 360), (400, 400), (0, 400)], "#a3854f")
        pen.rectangle((140, 200, 185, 345), "#60422a")
        pen.ellipse((40, 40, 290, 250), "#3c8547")
        for left, top in [(90, 100), (190, 80), (215, 165), (120, 180)]:
            pen.ellipse((left, top, left + 32, top + 32), "#d8412f")
    else:
        pen.rectangle((0, 350, 400, 400), "#cdb987")
        pen.polygon([(250, 200), (365, 125), (365, 275)], "#e2642a")
        pen.ellipse((55, 120, 290, 280), "#f29a36")
        pen.ellipse((95, 165, 125, 195), "#1d1d1d")
        for left, top in [(40, 85), (65, 35)]:
            pen.ellipse((left, top, left + 28, top + 28), "#bfe1f2")
    return image.resize((SIDE, SIDE), Image.Resampling.LANCZOS)


def panel(title: str, x: torch.Tensor, y: torch.Tensor) -> Image.Image:
    """A title over four images, each with its label underneath."""
    size = (len(x) * (SIDE + GAP) + 3 * GAP, TITLE_HEIGHT + SIDE + 2 * CAPTION_HEIGHT + GAP)
    image = Image.new("RGB", size, "white")
    pen, small = ImageDraw.Draw(image), ImageFont.load_default(11)
    pen.text((GAP, 3), title, "black", ImageFont.load_default(14))
    for place, (pixels, label) in enumerate(zip(x, y, strict=True)):
        left = GAP + place * (SIDE + GAP)
        image.paste(Image.fromarray(pixels.permute(1, 2, 0).numpy()), (left, TITLE_HEIGHT))
        if label.ndim == 0:
            parts = [CLASSES[label]]
        else:
            parts = [f"{name} {w:.0%}" for name, w in zip(CLASSES, label, strict=True) if w > 0]
        caption = "\n".join(", ".join(parts[start : start + 2]) for start in (0, 2))
        font = small if len(parts) == 1 else ImageFont.load_default(10)
        pen.text((left, TITLE_HEIGHT + SIDE + 2), caption, "#444444", font)
    return image


def main() -> None:
    x = torch.from_numpy(np.stack([paint(name) for name in CLASSES])).permute(0, 3, 1, 2)
    y = torch.arange(len(CLASSES))
    panels = [
        panel(title, *op.with_num_classes(len(CLASSES))(x, y, np.random.default_rng(2)))
        for title, op in PANELS.items()
    ]
    width, height = panels[0].size
    sheet = Image.new("RGB", (2 * width, len(panels) // 2 * height), "white")
    for place, image in enumerate(panels):
        sheet.paste(image, (place % 2 * width, place // 2 * height))
    sheet.save(Path(__file__).with_name("augmentations.png"), optimize=True)


if __name__ == "__main__":
    main()
