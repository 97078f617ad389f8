"""Time the loading of 12-megapixel photos, with a backbone that costs nothing, for each number of workers.

python benchmarks/loading.py [--workers 0 1 2 4 8]
"""

import argparse
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.config.presets import DEFAULT_PRESET, PRESETS
from frcnn.data.dataset import Sample
from frcnn.data.objects import make_objects
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import Size
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey, Views

SIZE = Size(4000, 3000)
FREE_NETWORK = SimpleNamespace(features=lambda batch: [torch.zeros(len(batch), 1, 1, 1)])


def write_photo(path):
    """With grain, so that the file is as large and as slow to decode as a phone's."""
    pixels = np.asarray(Image.open(SAMPLE_PHOTO).resize(SIZE))
    grain = np.random.default_rng(0).integers(-8, 9, pixels.shape, np.int16)
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, quality=92)


def photos_a_second(views, workers, count):
    """As when the feature cache is filled: decode, augment, and pass through the backbone."""
    with closing(Loader(views, FREE_NETWORK, Runtime.choose("cpu", "float32"), workers)) as loader:
        started = time.perf_counter()
        for batch in loader.load([[ViewKey(0, number)] for number in range(count)]):
            loader.computed(batch)
        return count / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2, 4, 8, 16])
    parser.add_argument("--photos", type=int, default=120)
    options = parser.parse_args()
    preset = PRESETS[DEFAULT_PRESET]
    torch.set_num_threads(1)  # idle threads spin, and would take time from the workers
    with tempfile.TemporaryDirectory() as scratch:
        write_photo(path := Path(scratch) / "photo.jpg")
        sample = Sample(0, path, path, make_objects([[900, 900, 2000, 2500]], [0]), SIZE)
        views = Views({0: sample}, ["person"], preset.model.input, preset.recipe.augmentation)
        print(f"A photo has {path.stat().st_size / 1e6:.1f} MB, and there are {os.cpu_count()} cores.\n")
        print("| Workers | Photos a second | Ratio to the first row |\n| --- | --- | --- |")
        rates = []
        for workers in (count for count in options.workers if count <= os.cpu_count()):
            rates.append(photos_a_second(views, workers, options.photos))
            print(f"| {workers} | {rates[-1]:.1f} | {rates[-1] / rates[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
