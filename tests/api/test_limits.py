"""Caps, limits and extreme inputs: none gives a wrong number in silence, or a traceback."""

import gc
import json
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngImageFile
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import frcnn
from frcnn.config.spec import InputSpec
from frcnn.data.images import inspect_image, read_image
from frcnn.inference.backend import Backend
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.structures import boxes
from frcnn.structures.instances import Instances
from frcnn.structures.provenance import Provenance
from layouts import write_voc
from shapes import SMALL_FROZEN_MODEL

MODEL = Path(__file__).parents[1] / "stored/format-2.safetensors"
GRID = np.array([(5 * x, 4 * y, 5 * x + 4, 4 * y + 3) for x in range(20) for y in range(20)], float)


@pytest.fixture
def crowd(tmp_path):
    """400 objects in one image."""
    for split in ("train", "val"):
        write_voc(tmp_path / "crowd" / split, {split: [("ant", *map(int, box)) for box in GRID]})
    Image.effect_noise((100, 80), 50).save(tmp_path / "crowd/val/val.jpg")  # or it would be a copy
    return tmp_path / "crowd"


class Perfect(Backend):
    classes, input, batch_size, provenance = ("ant",), InputSpec(100, 1), 1, Provenance()
    threshold = 0.5

    def detect(self, pixels, selection, proposals):
        return [Instances(GRID, np.linspace(1, 0.6, 400), np.zeros(400, int))[: selection.max_detections]]


def test_a_perfect_detector_counts_a_crowd_and_scores_1_on_it(crowd, caplog):
    detector = frcnn.Detector(Perfect())
    assert frcnn.evaluate(crowd, detector, protocol="voc2010").summary["mAP"] == 1
    assert len(detector.detect(crowd / "val/val.jpg")) == 400
    assert "cap" not in caplog.text


def test_validation_gives_a_perfect_detector_1_on_a_crowd(crowd, tmp_path, monkeypatch):
    def perfect(head, maps, selection):
        (size,) = maps.batch.sizes
        found = torch.tensor(GRID * [size.width / 100, size.height / 80, size.width / 100, size.height / 80])
        return [
            Instances(found, torch.ones(400), torch.zeros(400, dtype=torch.long))[: selection.max_detections]
        ]

    monkeypatch.setattr(TwoStageHead, "predict", perfect)
    frcnn.train(crowd, tmp_path / "run", epochs=1, settings=SMALL_FROZEN_MODEL)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["AP"] == 1


def test_nms_among_many_classes_compares_no_boxes_of_different_classes(monkeypatch):
    rng, pairs, iou = np.random.default_rng(0), [], boxes.iou
    corners = np.sort(rng.uniform(0, 100, (300 * 20, 2, 2)), axis=1).reshape(-1, 4)
    monkeypatch.setattr(boxes, "iou", lambda a, b: (pairs.append(len(a) * len(b)), iou(a, b))[1])
    boxes.nms(corners, rng.random(len(corners)), 0.5, 301 * 300, np.arange(len(corners)) % 300)
    assert sum(pairs) <= 300 * 20**2


@pytest.mark.parametrize("hot", [np.s_[7, 9], np.s_[7:9, 9:11], np.s_[:, 9], np.s_[::5, ::5]])
def test_hot_pixels_do_not_darken_a_deep_image(hot, tmp_path):
    pixels = np.full((40, 60), 2007, np.uint16)  # 125 of 255, in twelve bits
    pixels[hot] = 65535
    Image.fromarray(pixels).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png").getpixel((31, 21)) == (125,) * 3


def test_a_small_bright_object_still_sets_the_gain_of_a_deep_image(tmp_path):
    pixels = np.full((400, 600), 257, np.uint16)
    pixels[7:10, 9:12] = 257 * 200
    Image.fromarray(pixels).save(tmp_path / "deep.png")
    assert [read_image(tmp_path / "deep.png").getpixel(place)[0] for place in ((0, 0), (10, 8))] == [1, 200]


@pytest.mark.parametrize("exif_first", [True, False])
def test_a_pngs_size_is_learned_without_decoding_it(exif_first, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    Image.new("RGB", (30, 20)).save(path := tmp_path / "a.png", exif=exif)
    if not exif_first:  # as ImageMagick writes it
        content = path.read_bytes()
        start, end = (content.index(kind) - 4 for kind in (b"eXIf", b"IDAT"))
        path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert read_image(path).size == (20, 30)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    assert inspect_image(path) == ((20, 30), 6)


@pytest.mark.slow
def test_a_check_decodes_one_vast_image_at_a_time(tmp_path, monkeypatch):
    write_voc(tmp_path, {str(number): [("cat", 1, 1, 9, 9)] for number in range(4)})
    for number in range(4):
        (tmp_path / f"{number}.jpg").unlink()
        Image.new("1", (5000, 5000)).save(tmp_path / f"{number}.png")
    decoding, overlaps, load = set(), [], ImageFile.ImageFile.load

    def watched(image):
        decoding.add(threading.get_ident())
        time.sleep(0.05)
        overlaps.append(len(decoding))
        decoding.remove(threading.get_ident())
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", watched)
    frcnn.check_dataset(tmp_path)
    assert set(overlaps) == {1}


def test_drawing_a_tiled_image_holds_one_copy_of_it(tmp_path, cli, monkeypatch):
    Image.new("RGB", (700, 500)).save(tmp_path / "vast.png")
    copies, save = [], Image.Image.save

    def counting(picture, *given, **options):
        gc.collect()
        alive = (thing for thing in gc.get_objects() if type(thing) in (Image.Image, PngImageFile))
        copies.append(sum(thing.size == (700, 500) for thing in alive))
        save(picture, *given, **options)

    monkeypatch.setattr(Image.Image, "save", counting)
    assert (
        cli(
            "detect", tmp_path / "vast.png", "--model", MODEL, "--tile", 300, "--out", tmp_path / "out"
        ).status
        == 0
    )
    assert copies == [1]


def rewritten_model(path, change_header=lambda header: None, change_tensors=lambda tensors: None):
    with safe_open(MODEL, "pt") as file:
        header = json.loads(file.metadata()["frcnn"])
    change_header(header)
    change_tensors(tensors := load_file(MODEL))
    save_file(tensors, path, {"frcnn": json.dumps(header)})
    return path


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_model_whose_weights_are_not_finite_is_refused(value, tmp_path):
    path = rewritten_model(
        tmp_path / "m", change_tensors=lambda tensors: tensors["head.grid.bias"][3:4].fill_(value)
    )
    with pytest.raises(frcnn.FrcnnError, match="weights that are not finite"):
        frcnn.load(path)


def test_a_vast_size_in_a_models_header_is_refused(tmp_path):
    path = rewritten_model(tmp_path / "m", lambda header: header["spec"]["neck"].update(channels=10**9))
    with pytest.raises(frcnn.FrcnnError, match=r"<= 4096.*neck\.channels"):
        frcnn.load(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train {data} --out {out} --set neck.channels=1000000000", "at most 4,096"),
        ("train {data} --out {out} --set batch_size=1000000000", "at most 4,096"),
        ("train {data} --out {out} --minutes 1e308", "at most 1,000,000,000"),
        (
            "info --preset zf --set head.box_head.width=16384 --set head.pooler.output_size=64",
            "the limit is 1,000,000,000",
        ),
        ("detect {data}/test --model {model} --set head.passes=1000000000", "at most 16,"),
        ("detect {data}/test --model {model} --max-detections 100000000000000000000", "below 2**63"),
        ("evaluate {data} --model {model} --max-detections 100000000000000000000", "below 2**63"),
    ],
)
def test_a_size_past_its_limit_is_refused_at_once(arguments, message, few_shapes, tmp_path, cli):
    done = cli(*arguments.format(data=few_shapes, out=tmp_path / "run", model=MODEL).split())
    assert (done.status, done.err.count("error: ")) == (1, 1)
    assert message in done.err
