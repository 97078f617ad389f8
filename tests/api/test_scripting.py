"""What a script does with results, and what it may give a detector."""

import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import frcnn
from frcnn.config.spec import InputSpec
from frcnn.inference.backend import Backend
from frcnn.inference.thresholds import parse_threshold
from frcnn.structures.instances import Instances
from frcnn.structures.provenance import Provenance

CLASSES = ("person", "car", "bus")
BOXES = np.array([[10, 20, 30, 60], [40, 10, 90, 30], [0, 0, 8, 6]], np.float32)
FOUND = frcnn.Detections(
    BOXES, np.array([0.875, 0.75, 0.25], np.float32), np.array([0, 1, 1]), CLASSES, 100, 80
)
TRACKED = replace(FOUND, image=Path("road.mp4"), frame=3, time=0.12, track_ids=np.array([7, -1, 0]))
PIXELS = np.random.default_rng(0).integers(0, 256, (80, 100, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def encoded(pixels=PIXELS):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Recorder(Backend):
    """Finds `FOUND`, and keeps the pixels that it was shown."""

    classes, input, batch_size, provenance = CLASSES, InputSpec(100, 1), 1, Provenance()
    threshold = 0.5

    def __init__(self, **best_thresholds):
        self.best_thresholds = best_thresholds

    def detect(self, pixels, selection, proposals):
        self.pixels = pixels[0]
        found = Instances(FOUND.boxes, FOUND.scores, FOUND.labels)
        return [
            found[found.scores >= np.array(selection.thresholds(3))[found.labels]][: selection.max_detections]
        ]


class Pipe(io.BytesIO):
    def seek(self, *position):
        raise io.UnsupportedOperation


def test_a_number_picks_one_detection_and_iteration_gives_each():
    one = FOUND[1]
    assert (one.name, one.score, one.box, one.label, one.id) == ("car", 0.75, (40, 10, 90, 30), 1, None)
    assert list(FOUND) == [FOUND[np.int64(0)], FOUND[FOUND.scores.argsort()[1]], FOUND[-1]]
    assert ("car" in FOUND, "bus" in FOUND, one in FOUND) == (True, False, True)
    with pytest.raises(IndexError):
        FOUND[3]


@pytest.mark.parametrize("index", [FOUND.names == "car", FOUND.names != "car", np.True_, "car"])
def test_a_lone_truth_value_as_an_index_points_to_of(index):
    with pytest.raises(frcnn.FrcnnError, match=r"found\.of\("):
        FOUND[index]


def test_of_and_counts():
    assert FOUND.of("car", "bus").scores.tolist() == FOUND.of(["car"]).scores.tolist() == [0.75, 0.25]
    assert list(FOUND.counts().items()) == [("car", 2), ("person", 1)]
    nothing = FOUND.of("bus")
    assert (nothing.counts(), nothing.to_records(), nothing.crops(PIXELS), list(nothing.of("car"))) == (
        {},
        [],
        [],
        [],
    )
    with pytest.raises(frcnn.FrcnnError, match="no class 'Car'; its classes are person, car, bus"):
        FOUND.of("Car")


@pytest.mark.parametrize("which", [slice(1, None), [1, 2], FOUND.labels == 1, torch.tensor([1, 2])])
def test_ids_stay_beside_their_boxes(which):
    assert TRACKED[which].ids == [None, 0]
    assert FOUND[which].ids is None


def test_records_have_the_same_columns_with_or_without_tracks():
    assert FOUND.to_records()[0] == {
        **dict.fromkeys(["filename", "image", "frame", "time", "id", "zone"]),
        **{"width": FOUND.width, "height": FOUND.height, "class": "person", "score": 0.875, "area": 800},
        **{"xmin": 10, "ymin": 20, "xmax": 30, "ymax": 60, "x1": 10, "y1": 20, "x2": 30, "y2": 60},
    }
    more = {"filename": "road.mp4", "image": "road.mp4", "frame": 3, "time": 0.12, "id": 7}
    assert json.loads(json.dumps(TRACKED.to_records()))[0] == FOUND.to_records()[0] | more
    assert FOUND.to_dict()["detections"][0] == {"class": "person", "score": 0.875, "box": [10, 20, 30, 60]}
    assert [one["id"] for one in TRACKED.to_dict()["detections"]] == [7, None, 0]


def test_crops_are_the_boxes_pixels(tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded())
    for crops in (
        FOUND.crops(PIXELS),
        FOUND.crops(PIXELS[..., ::-1], bgr=True),
        replace(FOUND, image=path).crops(),
    ):
        assert np.array_equal(crops[1], PIXELS[10:30, 40:90])
    assert FOUND.crops(Image.new("RGB", (200, 160)))[1].size == (100, 40)
    odd = replace(FOUND, boxes=np.array([[5, 5, 5.2, 5.2], [-9, 70, 20, 99], [100, 80, 120, 90]]))
    assert [crop.size for crop in odd.crops(PIXELS)] == [(1, 1), (20, 10), (1, 1)]
    with pytest.raises(frcnn.FrcnnError, match="give the image"):
        TRACKED.crops()


def test_supervision_takes_the_detections():
    supervision = pytest.importorskip("supervision")
    converted = TRACKED.to_supervision()
    assert converted.box_area.tolist() == [800, 1000, 48]
    cars = converted[converted["class_name"] == "car"]
    assert (cars.confidence.tolist(), cars.class_id.tolist()) == ([0.75, 0.25], [1, 1])
    assert (converted.tracker_id.tolist(), FOUND.to_supervision().tracker_id) == ([7, -1, 0], None)
    assert len(supervision.Detections.merge([converted, TRACKED[:0].to_supervision()])) == 3
    assert supervision.BoxAnnotator().annotate(np.zeros_like(PIXELS), converted)[40, 10].any()


def test_without_supervision_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(frcnn.FrcnnError, match="pip install supervision"):
        FOUND.to_supervision()


SOURCES = {
    "bytes": (encoded(), False),
    "bytearray": (bytearray(encoded()), False),
    "file object": (io.BytesIO(encoded()), False),
    "bytes, which bgr leaves alone": (encoded(), True),
    "OpenCV's frame": (PIXELS[..., ::-1], True),
    "uint8 tensor": (TENSOR, False),
    "float tensor": ((TENSOR / 255).requires_grad_(), False),
    "batch of one": (TENSOR[None].half() / 255, False),
    "channels last": (torch.from_numpy(PIXELS), False),
    "BGR tensor": (TENSOR.flip(0), True),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_source_gives_the_same_pixels(kind):
    source, bgr = SOURCES[kind]
    found = frcnn.Detector(backend := Recorder()).detect(source, bgr=bgr)
    assert np.array_equal(backend.pixels, PIXELS)
    assert np.array_equal(frcnn.draw(source, found[:0], bgr=bgr), PIXELS)


def test_a_stream_that_cannot_go_back_is_read_and_a_batch_is_several_images():
    detector = frcnn.Detector(backend := Recorder())
    detector.detect(Pipe(encoded()))
    assert np.array_equal(backend.pixels, PIXELS)
    assert len(list(detector.detect_many(torch.stack([TENSOR, TENSOR])))) == 2


def closed():
    with io.BytesIO(encoded()) as file:
        return file


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        (None, "OpenCV gives None"),
        (3, "must be a path.*not int"),
        ([PIXELS], "detect_many"),
        (b"", "is empty"),
        (b"text", "not an image"),
        (io.StringIO("text"), "'rb'"),
        (closed(), "closed file"),
        (Image.new("RGB", (0, 5)), "is empty"),
        (PIXELS / 255, "astype"),
        (PIXELS[..., 0], "fromarray"),
        (TENSOR.numpy(), "channels last"),
        (TENSOR / 128 - 1, "leave normalising"),
        (TENSOR.long(), "must be uint8"),
        (TENSOR * torch.nan, "from 0 to 1"),
        (torch.stack([TENSOR, TENSOR]), "detect_many"),
    ],
)
def test_any_other_source_is_refused_with_a_remedy(source, remedy):
    uses = [frcnn.Detector(Recorder()).detect, lambda image: frcnn.draw(image, FOUND)]
    for use in uses if source is None else [*uses, FOUND.crops]:
        with pytest.raises(frcnn.FrcnnError, match=remedy):
            use(source)


@pytest.mark.parametrize("source", ["a.jpg", encoded(), io.BytesIO(), PIXELS, TENSOR, None], ids=type)
def test_detect_many_refuses_one_image(source):
    with pytest.raises(frcnn.FrcnnError, match="alone, use detect"):
        frcnn.Detector(Recorder()).detect_many(source)


def test_thresholds_by_class(caplog):
    detector = frcnn.Detector(Recorder(person=0.9, car=0.25, bus=None))
    assert detector.detect(PIXELS, {"car": 0.8}).names == ["person"]
    assert detector.detect(PIXELS, {"car": 0.1}, classes=["car"]).names == ["car", "car"]
    assert detector.detect(PIXELS, "best").names == detector.detect(PIXELS, "best").names == ["car", "car"]
    assert caplog.text.count("for bus") == 1
    assert detector.best_thresholds == {"person": 0.9, "car": 0.25}


def test_where_nothing_is_found_the_best_near_miss_of_a_wanted_class_is_named():
    detector = frcnn.Detector(Recorder())
    nothing = detector.detect(PIXELS, 0.9)
    assert (len(nothing), nothing.near_miss) == (0, FOUND[0])
    assert repr(nothing).endswith("nothing, but nearly person at 87.5%>")
    assert detector.detect(PIXELS, 0.9, classes="car").near_miss == FOUND[1]
    assert detector.detect(PIXELS, classes="bus").near_miss is None
    assert detector.detect(PIXELS, 0.8).near_miss is None


def test_a_near_miss_takes_no_place_from_a_detection():
    found = frcnn.Detector(Recorder()).detect(PIXELS, {"person": 0.9}, max_detections=1)
    assert list(found) == [FOUND[1]]


def test_thresholds_as_they_are_typed():
    assert [parse_threshold(text) for text in (".3", "Best")] == [0.3, "best"]
    assert parse_threshold("car=0.6, tench, Tinca tinca = 1") == {"car": 0.6, "tench, Tinca tinca": 1}
    for text in ("", "high", "car=", "=0.5", "car=0.6,bus", "car=0,6"):
        with pytest.raises(frcnn.FrcnnError, match=r"such as car=0\.6"):
            parse_threshold(text)


@pytest.mark.parametrize(
    ("threshold", "cause"),
    [
        ("best", "stores no best thresholds"),
        ("0.5", "a number, a mapping by class or 'best'"),
        (50, "between 0 and 1"),
        (float("nan"), "between 0 and 1"),
        ({"cars": 0.5}, "no class 'cars'"),
        ({"car": "high"}, "of 'car' must be between 0 and 1"),
    ],
)
def test_a_threshold_that_cannot_be_used_is_refused(threshold, cause):
    with pytest.raises(frcnn.FrcnnError, match=cause):
        frcnn.Detector(Recorder()).detect(PIXELS, threshold)
