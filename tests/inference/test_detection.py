import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import frcnn
from frcnn.report.palette import class_colour
from frcnn.structures.boxes import iou


@pytest.fixture(scope="module")
def photo(shapes):
    """The test image with the most objects."""
    return max(frcnn.read_dataset(shapes).split("test").samples, key=lambda sample: len(sample.objects))


def test_a_path_an_image_and_an_array_give_the_same(detector, photo):
    image = Image.open(photo.path)
    found = [detector.detect(source) for source in (str(photo.path), image, np.array(image))]
    assert len(found[0])
    assert (
        found[0].to_dict()["detections"]
        == found[1].to_dict()["detections"]
        == found[2].to_dict()["detections"]
    )


def test_boxes_are_in_the_pixels_of_the_original(detector, photo):
    image = Image.open(photo.path)
    found = detector.detect(image.resize((5 * image.width, 5 * image.height)), 0.3)
    assert (found.width, found.height) == (5 * image.width, 5 * image.height)
    assert iou(5 * photo.objects["box"], found.boxes).max(axis=1).min() > 0.6


def test_the_threshold_the_classes_and_the_cap_only_select(detector, photo):
    everything = detector.detect(photo.path, 0, max_detections=10_000)
    assert sorted(set(everything.names)) == sorted(detector.classes)
    assert (np.diff(everything.scores) <= 0).all()
    for options, wanted in [
        ({"threshold": 0.2}, everything.scores >= 0.2),
        ({"threshold": 0, "max_detections": 2}, slice(2)),
        ({"threshold": 0, "classes": ["block"]}, np.array(everything.names) == "block"),
    ]:
        assert detector.detect(photo.path, **options).to_dict() == everything[wanted].to_dict()


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
def test_an_image_of_any_shape_gives_a_result(size, detector):
    found = detector.detect(Image.new("RGB", size), 0)
    assert (found.boxes >= 0).all()
    assert (found.boxes <= [*size, *size]).all()


def test_detect_many_is_lazy(detector, photo):
    results = detector.detect_many([photo.path, "missing.jpg"])
    assert next(results).image == photo.path
    with pytest.raises(frcnn.FrcnnError, match=r"missing\.jpg does not exist"):
        next(results)


def test_bfloat16_scores_about_as_float32_does(shapes, run, detector):
    exact, fast = (
        frcnn.evaluate(shapes, model) for model in (detector, frcnn.load(run, precision="bfloat16"))
    )
    assert fast.summary["AP"] == pytest.approx(exact.summary["AP"], abs=0.03)


def test_a_box_is_drawn_in_its_class_colour_on_a_copy():
    image = Image.new("RGB", (200, 200))
    found = frcnn.Detections(
        np.array([[40.0, 50, 150, 160]]), np.ones(1), np.array([1]), ("a", "é\n"), 200, 200
    )
    picture = frcnn.draw(image, found)
    assert picture.getpixel((40, 120)) == class_colour(1)
    assert picture.getpixel((100, 120)) == (0, 0, 0)
    assert picture.crop((40, 30, 150, 49)).getbbox()  # the caption
    assert image.getbbox() is None
    assert len({class_colour(label) for label in range(80)}) == 80


def test_lettering_suits_small_objects_in_a_vast_image():
    found = frcnn.Detections(
        np.array([[900.0, 900, 940, 940]]), np.ones(1), np.array([0]), ("a",), 6000, 6000
    )
    _, top, _, bottom = frcnn.draw(Image.new("RGB", (6000, 6000)), found).getbbox()
    assert bottom - top < 2 * 40


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_of_each_format_still_finds_its_shapes(version, shapes):
    stored = frcnn.load(
        Path(__file__).parents[1] / f"stored/format-{version}.safetensors", precision="float32"
    )
    assert frcnn.evaluate(shapes, stored).summary["AP"] > 0.9


def test_a_file_that_is_no_model_is_refused_by_name(run, tmp_path):
    model = run / "model.safetensors"
    with safe_open(model, "pt") as file:
        header = json.loads(file.metadata()["frcnn"])
    (tmp_path / "cut").write_bytes(model.read_bytes()[:-100])
    save_file({"weight": torch.zeros(1)}, tmp_path / "foreign")
    save_file(load_file(model), tmp_path / "future", {"frcnn": json.dumps(header | {"format_version": 99})})
    causes = {
        "cut": "damaged",
        "foreign": "not a model that frcnn wrote",
        "future": "newer",
        "gone": "not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(frcnn.FrcnnError, match=f"{name} .*{cause}"):
            frcnn.load(tmp_path / name)
