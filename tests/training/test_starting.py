"""Starting from a trained model: blank classes, `--keep-classes`, and learning from all of a few photos."""

import json
from dataclasses import replace

import numpy as np
import pytest

import frcnn
from frcnn.config.anchors import suit
from frcnn.config.presets import PRESETS
from frcnn.data.class_names import matching_labels
from frcnn.data.dataset import Sample
from frcnn.data.objects import make_objects
from frcnn.structures.boxes import Size
from frcnn.training.keeping import _completed
from frcnn.weights.model_file import load_model
from shapes import SMALL_FROZEN_MODEL

FROZEN = {"trained_stages": 0, "cache.views": 1}


def only_wedges(dataset, name):
    """The shapes as someone would label them who wants one class, and calls it `name`."""
    samples = [replace(s, objects=s.objects[s.objects["label"] == 2]) for s in dataset.samples]
    return replace(dataset.with_samples(samples), classes=("disc", "block", name)).with_classes((name,))


def test_voc_and_coco_spellings_match_but_the_same_spelling_comes_first():
    assert matching_labels(["Couch", "tv", "dog", "kiwi"], ["dog", "sofa", "tvmonitor"]) == {0: 1, 1: 2, 2: 0}
    assert matching_labels(["sofa", "couch"], ["sofa", "Couch"]) == {0: 0, 1: 1}


def test_a_detection_is_scored_under_the_other_spelling_with_no_class_map(few_shapes):
    dataset = only_wedges(frcnn.read_dataset(few_shapes).split("train"), "couch")
    found = [replace(image, classes=("sofa",)) for image in dataset]
    assert frcnn.evaluate(dataset, found).summary["AP"] == pytest.approx(1)


def test_a_class_under_a_new_name_is_found_before_any_real_step(run, shapes, tmp_path):
    dataset = only_wedges(frcnn.read_dataset(shapes), "triangle")
    few = dataset.split("train")[:16]
    settings = FROZEN | {"learning_rate": 1e-9, "fits_data": False}
    detector = frcnn.train(few, tmp_path, weights=run, epochs=1, val_split="none", settings=settings)
    before = frcnn.evaluate(shapes, frcnn.load(run), split="test").per_class["wedge"]["AP50"]
    assert frcnn.evaluate(dataset, detector, split="test").summary["AP50"] > 0.85 * before > 0.5


@pytest.mark.parametrize(("sides", "suits"), [([40, 40], True), ([15, 15], False), ([300, 10], False)])
def test_trained_anchors_are_kept_only_for_objects_that_are_like_them(sides, suits):
    # The smallest anchor is 28 pixels square, which a square of 15 overlaps by 0.29.
    assert suit(PRESETS["dinov2-small"].model.head.anchors, np.array([sides], float)) == suits


def test_lost_classes_are_named(run, few_shapes, tmp_path, capsys):
    dataset = only_wedges(frcnn.read_dataset(few_shapes), "wedge")
    assert frcnn.train(dataset, tmp_path, weights=run, epochs=1, settings=FROZEN).classes == ("wedge",)
    assert "will not find disc, block" in " ".join(capsys.readouterr().err.split())


def test_kept_classes_stay_good_although_the_new_photos_leave_them_unlabelled(run, shapes, tmp_path):
    dataset = only_wedges(frcnn.read_dataset(shapes), "triangle")
    few = dataset.split("train")[:16]
    options = {"weights": run, "keep_classes": True, "epochs": 8, "val_split": "none", "settings": FROZEN}
    detector = frcnn.train(few, tmp_path, **options)
    old = frcnn.load(run)
    assert detector.classes == ("disc", "block", "wedge", "triangle")
    assert detector.threshold == old.threshold
    assert load_model(tmp_path).spec.head.anchors == load_model(run).spec.head.anchors
    before, after = (frcnn.evaluate(shapes, model, split="test").per_class for model in (old, detector))
    assert after["disc"]["AP"] + after["block"]["AP"] > 0.93 * (before["disc"]["AP"] + before["block"]["AP"])
    assert frcnn.evaluate(dataset, detector, split="test").summary["AP50"] > 0.5
    assert frcnn.train(few, tmp_path, resume=True, **options).classes == detector.classes


def test_the_old_model_labels_only_what_nobody_looked_for(tmp_path):
    sample = Sample(0, tmp_path, tmp_path, make_objects([[0, 0, 10, 10]], [2]), Size(99, 99))
    sample = replace(sample, verified=frozenset({"dog", "kiwi"}))
    found = frcnn.Detections(
        boxes=np.array([[0, 0, 10, 11], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]], float),
        scores=np.array([0.9, 0.9, 0.3, 0.9]),
        labels=np.array([0, 0, 0, 1]),
        classes=("apple", "dog"),
        width=99,
        height=99,
    )
    completed = _completed(sample, found, threshold=0.5)
    assert completed.objects["box"].tolist() == [[0, 0, 10, 10], [20, 0, 30, 10]]
    assert completed.regions["box"].tolist() == [[40, 0, 50, 10]]


def test_keeping_classes_needs_a_model(cli, few_shapes, tmp_path):
    done = cli("train", few_shapes, "--out", tmp_path / "run", "--keep-classes")
    assert done.status == 1
    assert "--weights" in done.err


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "holds_out"), [({}, False), ({"held_out_fraction": 0.2}, True)])
def test_a_few_photos_are_all_learned_from(settings, holds_out, few_shapes, tmp_path):
    frcnn.train(few_shapes / "train", tmp_path, epochs=1, settings=SMALL_FROZEN_MODEL | settings)
    stored = json.loads((tmp_path / "settings.json").read_text())
    assert stored["training_images"] + len(stored["validation_images"]) == 8
    assert bool(stored["validation_images"]) == holds_out
