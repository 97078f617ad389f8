"""A program's own datasets, transforms, tensors and detectors, and its mistakes."""

import inspect
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import frcnn
from blobs import rectangle
from frcnn.config.recipe import Augmentation
from frcnn.config.spec import InputSpec
from frcnn.data.cleaning import with_sizes
from frcnn.data.pairs import read_pairs
from frcnn.structures.boxes import Size
from frcnn.training.data.transformed_views import TransformedViews
from frcnn.training.data.views import ViewKey
from shapes import CLASSES, SMALL_FROZEN_MODEL

MODEL = Path(__file__).parents[1] / "stored/format-2.safetensors"
QUICK = {"epochs": 1, "settings": SMALL_FROZEN_MODEL | {"input": {"long_side": 64, "size_divisor": 16}}}


class Pairs(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        image = self.dataset[index]
        target = {"boxes": torch.tensor(image.boxes), "labels": torch.tensor(image.labels)}
        return v2.functional.to_image(Image.open(image.path)) / 255, target


@pytest.mark.slow
def test_pairs_train_and_only_training_images_are_transformed(few_shapes, tmp_path):
    calls = []

    def transform(image, target):
        calls.append(target)
        return v2.RandomHorizontalFlip()(image, target)

    pairs = Pairs(frcnn.read_dataset(few_shapes))
    detector = frcnn.train(pairs, tmp_path, classes=CLASSES, transform=transform, **QUICK)
    assert detector.classes == CLASSES
    assert len(calls) == json.loads((tmp_path / "metrics.jsonl").read_text())["images_seen"]


@pytest.mark.slow
def test_a_list_of_datasets_trains_from_a_detector(few_shapes, few_outlined, detector, tmp_path, capsys):
    parts = [frcnn.read_dataset(folder).split("train")[:3] for folder in (few_shapes, few_outlined)]
    frcnn.train(parts, tmp_path, weights=detector, epochs=1, val_split="none", masks=False)
    assert json.loads((tmp_path / "settings.json").read_text())["training_images"] == 6
    assert "knows 3 of the 3 classes" in capsys.readouterr().err


def test_a_transform_moves_pixels_boxes_masks_and_crowds_together(tmp_path):
    masks = np.stack([rectangle(10, 20, 50, 60), rectangle(60, 0, 80, 10), rectangle(110, 80, 120, 90)])
    boxes = [[10, 20, 50, 60], [60, 0, 80, 10], [110, 80, 120, 90]]
    target = {"boxes": boxes, "labels": ["b", "a", "a"], "masks": masks, "iscrowd": [0, 1, 0]}
    dataset = read_pairs(
        [(255 * masks[0, ..., None].repeat(3, 2).astype(np.uint8), target)], ["a", "b"], tmp_path
    )

    def transform(image, target):
        image, target = v2.RandomHorizontalFlip(1)(image, target)
        for key in ("boxes", "masks"):
            target[key] = v2.functional.crop(target[key], 0, 20, 80, 100)
        return v2.SanitizeBoundingBoxes()(v2.functional.crop(image, 0, 20, 80, 100), target)

    samples = dict(enumerate(dataset.samples))
    views = TransformedViews(samples, dataset.classes, InputSpec(200, 1), Augmentation(), transform=transform)
    view = views[ViewKey(0, 1)]
    # Mirrored, x is 120 - x. The crop takes 20 from that, and the input doubles it.
    assert (view.size, view.target.objects.boxes.tolist()) == (Size(200, 160), [[100, 40, 180, 120]])
    assert (view.target.objects.labels.tolist(), view.target.ignored.tolist()) == ([1], [[40, 0, 80, 20]])
    np.testing.assert_array_equal(view.target.objects.shapes[0].mask(view.size), view.pixels[..., 0] > 127)


def test_a_random_transform_follows_the_seed_and_leaves_the_generator(tmp_path):
    pair = np.zeros((40, 40, 3), np.uint8), {"boxes": [[10, 10, 30, 30]], "labels": [0]}
    samples = dict(enumerate(with_sizes(read_pairs([pair], ["a"], tmp_path)).samples))
    shift = v2.RandomAffine(0, (0.2, 0.2))
    views = TransformedViews(samples, ["a"], InputSpec(64), Augmentation(), transform=shift)
    state = torch.get_rng_state()
    first, again, second = (views[ViewKey(0, n)].target.objects.boxes.tolist() for n in (1, 1, 2))
    assert first == again != second
    assert torch.equal(state, torch.get_rng_state())


def test_a_detector_stands_for_its_file_until_that_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODEL, "model.safetensors")
    detector = frcnn.load("model.safetensors", settings={"head.nms_iou": 0.1})
    monkeypatch.chdir(tmp_path.parent)
    assert frcnn.torch_module(detector).network.spec.head.nms_iou == 0.1
    assert frcnn.load(detector, size=64)._backend.network.spec.head.nms_iou == 0.1
    os.utime(tmp_path / "model.safetensors", ns=(1, 1))
    with pytest.raises(frcnn.FrcnnError, match="has changed or gone"):
        frcnn.export_model(detector, tmp_path / "model.onnx")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_tensors_of_any_type_are_scored(dtype):
    truth = [{"boxes": torch.tensor([[0, 0, 100, 100]]), "labels": torch.tensor([1])}]
    values = {"boxes": [[0, 0, 100, 72]], "labels": [1], "scores": [0.5]}
    found = [{key: torch.tensor(rows, dtype=dtype, requires_grad=True) for key, rows in values.items()}]
    assert frcnn.evaluate_arrays(truth, found).summary["AP"] == pytest.approx(0.5)  # IoUs of 0.5 to 0.7


def test_masks_are_scored_by_their_own_overlap():
    same = {"boxes": [[0, 0, 100, 50]], "labels": [0], "scores": [1]}
    nothing = {"boxes": [], "labels": [], "scores": []}
    truth = [same | {"masks": rectangle(0, 0, 100, 50)[None]}, nothing]
    soft = 0.2 + 0.6 * torch.tensor(rectangle(0, 0, 62, 50))[None, None]
    scores = frcnn.evaluate_arrays(truth, [same | {"masks": soft}, nothing], iou_type="segm")
    assert scores.summary["AP"] == pytest.approx(0.3)  # IoUs of 0.5, 0.55 and 0.6
    for found, words in ((same, "lacks 'masks'"), (same | {"masks": soft[..., :9]}, "unlike its truth")):
        with pytest.raises(frcnn.FrcnnError, match=words):
            frcnn.evaluate_arrays(truth, [found, nothing], iou_type="segm")


def test_rotated_boxes_are_scored_by_their_own_overlap():
    same = {"boxes": [[0, 0, 100, 100]], "labels": [0], "scores": [1]}
    diamond = [[50, 0], [100, 50], [50, 100], [0, 50]]
    narrower = [[50, 0], [100, 50], [69, 81], [19, 31]]  # 62% of it
    truth, found = ([same | {"corners": torch.tensor([corners])}] for corners in (diamond, narrower[::-1]))
    assert frcnn.evaluate_arrays(truth, found, iou_type="rotated").summary["AP"] == pytest.approx(0.3)
    with pytest.raises(frcnn.FrcnnError, match="lacks 'corners'"):
        frcnn.evaluate_arrays(truth, [same], protocol="dota")


def test_detections_are_scored_beside_numbered_labels(few_outlined):
    dataset = frcnn.read_dataset(few_outlined)
    truth = [
        {"boxes": image.boxes, "labels": image.labels, "masks": image.masks} for image in dataset if image
    ]
    for iou_type in ("bbox", "segm"):
        scores = frcnn.evaluate_arrays(truth, filter(len, dataset), iou_type=iou_type)
        assert (scores.summary["AP"], tuple(scores.per_class)) == (pytest.approx(1), CLASSES)


def test_a_wrong_argument_is_named():
    with pytest.raises(frcnn.FrcnnError, match=r"load: tile must be a whole number or None, not '512'"):
        frcnn.load(tile="512")
    with pytest.raises(frcnn.FrcnnError, match="unexpected keyword argument 'epoch'"):
        frcnn.train("data", "out", epoch=3)
    with pytest.raises(frcnn.FrcnnError, match="on_epoch must be a function"):
        frcnn.train("data", "out", on_epoch="print")  # at once, and not after the first epoch


@pytest.mark.slow
def test_no_wrong_argument_gives_a_raw_error(few_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    detector = frcnn.load(MODEL, size=64)
    data = frcnn.read_dataset(few_shapes).split("test")
    photo = data[0].path
    found = data[0]
    calls = {
        frcnn.check_dataset: [data],
        frcnn.compare: [data, [list(data)] * 2],
        frcnn.describe_dataset: [data],
        frcnn.draw: [photo, found],
        frcnn.draw_dataset: [data, "drawn"],
        frcnn.edit_dataset: [data],
        frcnn.evaluate: [data, list(data)],
        frcnn.evaluate_arrays: [[found], [found]],
        frcnn.evaluate_windows: [[1], [0]],
        frcnn.export_model: ["absent", "model.onnx"],
        frcnn.import_model: ["absent", "model.safetensors"],
        frcnn.load: [MODEL],
        frcnn.mend_dataset: [data, "absent"],
        frcnn.proposal_recall: [data, {"a": "absent"}],
        frcnn.propose: [[]],
        frcnn.read_dataset: [few_shapes],
        frcnn.review_dataset: ["absent", "review"],
        frcnn.torch_module: [MODEL],
        frcnn.train: ["absent", "run"],
        frcnn.write_dataset: [data, "copy", "voc"],
        frcnn.write_detections: [[found], "labels", "voc"],
        frcnn.Tracker: [],
        frcnn.Tracker().update: [found],
        detector.detect: [photo],
        detector.detect_many: [[photo]],
        detector.detect_video: ["absent.mp4"],
        data.split: ["test"],
        found.of: ["disc"],
        found.crops: [],
    }
    raw = []
    for function, arguments in calls.items():
        signature = inspect.signature(function)
        for name, parameter in signature.parameters.items():
            for wrong in (2.5, [None]):
                call = signature.bind(*arguments)
                call.arguments[name] = (wrong,) if parameter.kind is parameter.VAR_POSITIONAL else wrong
                try:
                    with suppress(frcnn.FrcnnError):
                        result = function(*call.args, **call.kwargs)
                        list(result if inspect.isgenerator(result) else ())
                except Exception as error:
                    raw.append(f"{function.__qualname__}({name}={wrong!r}): {error!r}")
    assert not raw, "\n".join(raw)
