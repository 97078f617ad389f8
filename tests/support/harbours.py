"""Generated ships, which lie side by side at any angle."""

import numpy as np
from PIL import Image, ImageDraw

SIZE = (160, 120)


def rectangle(x, y, width, height, degrees):
    """Its [4, 2] corners, turned clockwise on the screen."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (width / 2, height / 2)
    return offsets @ [[cos, sin], [-sin, cos]] + (x, y)


def draw_ships(rng, degrees=None):
    """An image, and the corners of two thin ships that are moored together and of a square barge."""
    degrees = rng.uniform(0, 180) if degrees is None else degrees
    beam = np.array([-np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    centre = rng.uniform((48, 50), (56, 70))
    ships = [rectangle(*centre + side * 5.5 * beam, 72, 8, degrees) for side in (-1, 1)]
    ships.append(rectangle(130, rng.uniform(30, 90), 28, 28, rng.uniform(0, 90)))
    image = Image.fromarray(rng.integers(0, 60, (*SIZE[::-1], 3), np.uint8))
    for corners in ships:
        ImageDraw.Draw(image).polygon(
            (corners - 0.5).round().ravel().tolist(), tuple(rng.integers(150, 256, 3))
        )
    return image, np.array(ships)


def write_harbours(root, **counts):
    """Write a dataset in DOTA's format, with a folder for each split."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        for folder in ("images", "labelTxt"):
            (root / split / folder).mkdir(parents=True)
        for number in range(count):
            image, ships = draw_ships(rng)
            image.save(root / split / "images" / f"{split}{number}.png")
            rows = (
                f"{' '.join(f'{value:.3f}' for value in corners.ravel())} {name} 0\n"
                for corners, name in zip(ships, ("ship", "ship", "barge"), strict=True)
            )
            (root / split / "labelTxt" / f"{split}{number}.txt").write_text("".join(rows))
    return root


def corner_gap(ours, theirs):
    """The furthest that a corner is off, whichever of them comes first. Both must go the same way round."""
    gaps = [abs(np.roll(ours, shift, axis=-2) - theirs).max(axis=(-1, -2)) for shift in range(4)]
    return np.min(gaps, axis=0).max()


def write_dota_case(root, seed):
    """Random truth in `labelTxt`, with difficult objects, and results of DOTA's first task in `results`."""
    rng = np.random.default_rng(seed)
    for folder in ("labelTxt", "results"):
        (root / folder).mkdir(parents=True)
    results = {"plane": "", "ship": ""}

    def text(corners):
        return " ".join(f"{value:.2f}" for value in corners.ravel())

    for image in range(8):
        rows = "imagesource:none\ngsd:1\n"
        for _ in range(rng.integers(1, 9)):
            name = rng.choice(list(results))
            true = rng.uniform([40, 40, 20, 8, 0], [120, 120, 70, 30, 360])
            skew = rng.uniform(-1.5, 1.5, (4, 2))  # DOTA's labels are no exact rectangles
            corners = (rectangle(*true) + skew)[:: rng.choice([1, -1])]
            rows += f"{text(corners)} {name} {int(rng.random() < 0.2)}\n"
            for _ in range(rng.integers(4)):
                found = rectangle(*true + rng.normal(0, [2, 2, 5, 2, 8]))
                results[name] += f"P{image} {rng.random():.9f} {text(found)}\n"
        (root / "labelTxt" / f"P{image}.txt").write_text(rows)
    for name, rows in results.items():
        (root / "results" / f"Task1_{name}.txt").write_text(rows)
