"""Draw the sample dataset: nuts, washers and screws on a workbench, in YOLO layout.

python examples/draw_hardware.py
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

OUT = Path(__file__).parent / "hardware"
SPLITS = {"train": 40, "val": 8, "test": 6}
WIDTH, HEIGHT = 384, 288
METALS = [(205, 208, 214), (214, 180, 96), (150, 156, 168), (196, 128, 92)]
SIDE = 240  # parts are drawn large and then shrunk, which smooths their edges


def nut(pen: ImageDraw.ImageDraw) -> None:
    pen.regular_polygon((120, 120, 86), 6, fill=(170, 255))
    pen.circle((120, 120), 70, fill=(245, 255))
    pen.circle((120, 120), 42, fill=(0, 0), outline=(110, 255), width=7)


def washer(pen: ImageDraw.ImageDraw) -> None:
    pen.circle((120, 120), 86, fill=(240, 255), outline=(175, 255), width=5)
    pen.circle((120, 120), 42, fill=(0, 0), outline=(175, 255), width=4)


def screw(pen: ImageDraw.ImageDraw) -> None:
    pen.polygon([(107, 30), (133, 30), (133, 200), (120, 236), (107, 200)], fill=(215, 255))
    for y in range(66, 200, 14):
        pen.line([(101, y + 6), (139, y - 4)], fill=(130, 255), width=6)
    pen.polygon([(84, 8), (156, 8), (156, 18), (133, 42), (107, 42), (84, 18)], fill=(250, 255))


PARTS = {"nut": (nut, 1.0), "washer": (washer, 1.0), "screw": (screw, 1.5)}


def bench(rng: np.random.Generator) -> Image.Image:
    grain = Image.fromarray(rng.integers(175, 256, (40, 4), np.uint8)).resize((WIDTH, HEIGHT))
    colour = np.array([(140, 100, 62), (58, 98, 80), (66, 80, 116)][rng.integers(3)]) * rng.uniform(0.7, 1.1)
    return ImageChops.multiply(grain.convert("RGB"), Image.new("RGB", grain.size, tuple(colour.astype(int))))


def part(name: str, rng: np.random.Generator) -> Image.Image:
    draw, scale = PARTS[name]
    grey = Image.new("LA", (SIDE, SIDE))
    draw(ImageDraw.Draw(grey))
    metal = Image.new("RGBA", grey.size, METALS[rng.integers(len(METALS))])
    turned = ImageChops.multiply(grey.convert("RGBA"), metal).rotate(rng.uniform(0, 360), expand=True)
    turned = turned.crop(turned.getbbox())
    zoom = scale * rng.uniform(0.18, 0.34)
    return turned.resize((round(turned.width * zoom), round(turned.height * zoom)))


def scene(rng: np.random.Generator) -> tuple[Image.Image, str]:
    image, rows = bench(rng), []
    taken = Image.new("L", image.size)
    for label in rng.integers(len(PARTS), size=rng.integers(5, 10)):
        piece = part(list(PARTS)[label], rng)
        x, y = int(rng.integers(WIDTH - piece.width)), int(rng.integers(HEIGHT - piece.height))
        box = (x, y, x + piece.width, y + piece.height)
        if taken.crop(box).getbbox():
            continue
        taken.paste(255, (x, y), piece)
        shadow = Image.new("L", image.size)
        shadow.paste(150, (x + 2, y + 3), piece)
        image.paste("black", mask=shadow.filter(ImageFilter.GaussianBlur(2)))
        image.paste(piece, (x, y), piece)
        fractions = np.array([x + piece.width / 2, y + piece.height / 2, *piece.size]) / ([WIDTH, HEIGHT] * 2)
        rows.append(f"{label} {' '.join(f'{value:.4f}' for value in fractions)}\n")
    return image, "".join(rows)


def main() -> None:
    rng = np.random.default_rng(0)
    for split, count in SPLITS.items():
        for kind in ("images", "labels"):
            (OUT / kind / split).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image, labels = scene(rng)
            image.save(OUT / "images" / split / f"{split}{number:02}.jpg", quality=75, optimize=True)
            (OUT / "labels" / split / f"{split}{number:02}.txt").write_text(labels)
    paths = "".join(f"{split}: images/{split}\n" for split in SPLITS)
    (OUT / "data.yaml").write_text(f"{paths}names: [{', '.join(PARTS)}]\n")


if __name__ == "__main__":
    main()
