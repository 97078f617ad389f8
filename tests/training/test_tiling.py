import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import frcnn
from frcnn.config.spec import InputSpec
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.fitting import wanted_input
from frcnn.data.objects import make_objects
from frcnn.inference.backend import Backend
from frcnn.structures.boxes import Size
from frcnn.structures.instances import Instances
from frcnn.structures.provenance import Provenance
from frcnn.structures.tiles import tiles_of
from shapes import CLASSES, SMALL_MODEL, draw_shapes


class BrightThings(Backend):
    """A perfect detector of whatever it is shown, pieces of objects included."""

    classes, input, batch_size, provenance = ("thing",), InputSpec(200, 1, tile=200), 3, Provenance()
    threshold = 0.5

    def detect(self, pixels, selection, proposals):
        return [self.find(image[..., 0] > 127) for image in pixels]

    def find(self, bright):
        spans = ndimage.find_objects(ndimage.label(bright)[0])
        boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in spans], np.float32).reshape(-1, 4)
        return Instances(boxes, np.ones(len(boxes), np.float32), np.zeros(len(boxes), int))


@pytest.mark.slow
@given(seed=st.integers(0, 2**31), width=st.integers(400, 1500), height=st.integers(400, 900))
def test_an_object_of_any_size_gives_one_box_wherever_the_seams_fall(seed, width, height):
    rng, pixels = np.random.default_rng(seed), np.zeros((height, width, 3), np.uint8)
    w, h = (np.exp(rng.uniform(np.log(12), np.log(300))) * rng.uniform(0.8, 1.2, 2)).astype(int)
    x, y = rng.integers([width - w, height - h])
    pixels[y : y + h, x : x + w] = 255
    found = frcnn.Detector(BrightThings()).detect(pixels)
    assert found.boxes.tolist() == [pytest.approx([x, y, x + w, y + h], abs=0.05 * max(w, h) + 1)]


def test_tiles_by_hand():
    windows = [tile.window for tile in tiles_of(Size(250, 90), 100, overlap=0.25)]
    assert windows == [(0, 0, 100, 90), (75, 0, 175, 90), (150, 0, 250, 90), (0, 0, 250, 90)]
    assert [tile.window for tile in tiles_of(Size(120, 90), 100)] == [(0, 0, 120, 90)]


@pytest.mark.parametrize(("side", "thing", "tile"), [(4000, 30, 640), (4000, 300, 0), (800, 6, 0)])
def test_tiles_are_chosen_for_small_objects_in_large_images(side, thing, tile, tmp_path):
    sample = Sample(0, tmp_path, tmp_path, make_objects([[0, 0, thing, thing]], [0]), Size(side, side))
    # In a tile of 640 an object of 30 pixels measures 24 of the input's 512.
    assert wanted_input(InputSpec(512), Dataset(tmp_path, ("a",), (sample,))).tile == tile


def write_mosaics(root, count, rng):
    """Each shape has another's name, so that a model of the shapes knows none of them."""
    root.mkdir(parents=True)
    rows = ["image,class,x1,y1,x2,y2"]
    for number in range(count):
        mosaic = Image.new("RGB", (960, 640), (35, 35, 35))
        for x, y in np.ndindex(6, 4):
            image, objects = draw_shapes(rng)
            mosaic.paste(image, (160 * x, 160 * y))
            rows += [
                f"{number}.png,{CLASSES[label - 1]},"
                + ",".join(map(str, np.add(box, [160 * x, 160 * y] * 2)))
                for label, *box in objects
            ]
        mosaic.save(root / f"{number}.png")
    (root / "labels.csv").write_text("\n".join(rows))


def test_a_model_learns_from_tiles_and_remembers_them(run, tmp_path, cli):
    rng = np.random.default_rng(0)
    for split, count in (("train", 3), ("test", 1)):
        write_mosaics(tmp_path / "data" / split, count, rng)
    settings = SMALL_MODEL | {"input.tile": 192}
    frcnn.train(
        tmp_path / "data",
        tmp_path / "run",
        preset="resnet18-fpn",
        weights=run,
        epochs=2,
        val_split="none",
        settings=settings,
        precision="float32",
    )

    def score(*options):
        return json.loads(
            cli("evaluate", tmp_path / "data", "--model", tmp_path / "run", "--json", *options).out
        )["summary"]["AP50"]

    assert score() > 0.75
    assert score("--tile", 0) < 0.3
