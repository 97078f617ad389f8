"""Scores that mean what they say, and the default threshold."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import find_objects, label
from scipy.special import expit, logit

import frcnn
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.cli.options import ModelOptions
from frcnn.evaluation.arrays import from_arrays
from frcnn.evaluation.calibrating import count_errors, fitted_calibration, match_at_iou50
from frcnn.evaluation.inputs import evaluation_input
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.structures.calibration import SCORING_THRESHOLD, Calibration
from frcnn.structures.instances import Instances
from frcnn.weights.model_file import load_model, read_header, save_model
from serving import Scripted, serving
from shapes import SMALL_FROZEN_MODEL

CALIBRATIONS = st.builds(Calibration, st.floats(0.25, 4), st.floats(-5, 5))


def inputs_of(images):
    """Each image is its number of objects, and each detection's score with whether it is right."""
    truth, found = [], []
    for objects, detections in images:
        places = iter(range(objects))
        lefts = [10 * next(places) if right else -20 for _, right in detections]
        truth.append(
            {"boxes": [[10 * x, 0, 10 * x + 8, 8] for x in range(objects)], "labels": ["a"] * objects}
        )
        scores = [score for score, _ in detections]
        found.append(
            {"boxes": [[x, 0, x + 8, 8] for x in lefts], "labels": ["a"] * len(lefts), "scores": scores}
        )
    return evaluation_input(*from_arrays(truth, found, None, ()))


def test_platt_scaling_multiplies_the_log_odds_and_adds_a_bias():
    # Odds of 1 to 3 are squared to 1 to 9, and then tripled.
    assert Calibration(2, np.log(3))(np.array([0.25, 0.5])) == pytest.approx([0.25, 0.75], abs=2e-3)


@given(CALIBRATIONS)
def test_a_calibration_keeps_the_order_and_the_boxes_that_are_scored(calibration):
    raw = np.array([0, 0.0005, SCORING_THRESHOLD, 0.02, 0.3, 0.31, 0.9, 1, np.inf])
    scores = calibration(raw)
    assert (np.diff(scores) > 0).all()
    assert scores[[0, 1, 2, -2, -1]] == pytest.approx(raw[[0, 1, 2, -2, -1]])
    assert calibration.inverse()(scores) == pytest.approx(raw, abs=1e-6)
    in_float32 = calibration(torch.tensor(raw[:-1], dtype=torch.float32))
    assert in_float32.numpy() == pytest.approx(scores[:-1], abs=1e-5)
    assert in_float32.max() <= 1


def test_the_count_error_is_summed_over_images():
    inputs = inputs_of([(2, [(0.9, True), (0.6, True), (0.4, False)]), (3, [(0.7, True), (0.3, True)])])
    # The two images are off by 1 and 1, by 0 and 2, and by 1 and 3, of 5 objects.
    assert count_errors(match_at_iou50(inputs), np.array([0.2, 0.5, 0.8])).tolist() == [0.4, 0.4, 0.8]


@pytest.mark.parametrize(("slope", "bias"), [(2, 1.5), (1, -1)])
def test_a_fit_finds_the_chances_from_which_the_detections_were_drawn(slope, bias):
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.05, 0.95, (300, 12))
    is_right = rng.random(scores.shape) < expit(slope * logit(scores) + bias)
    inputs = inputs_of(
        [
            (right.sum(), list(zip(row, right, strict=True)))
            for row, right in zip(scores, is_right, strict=True)
        ]
    )
    fitted = fitted_calibration(inputs)
    assert (fitted.slope, fitted.bias) == pytest.approx((slope, bias), abs=0.2)
    # Without misses, a count is off by the fewest where a box is as likely right as wrong.
    assert fitted.threshold == pytest.approx(0.5, abs=0.12)


def test_a_weak_model_is_not_given_a_threshold_at_which_it_finds_nothing():
    # One image in four has its object found, at 0.3, and an empty one has three false boxes at 0.35.
    # Reporting them all is off by 1.5 for each object, and reporting none by 1.
    images = [(1, [(0.3, True)]), (1, []), (1, []), (1, []), (0, [(0.35, False)] * 3)]
    fitted = fitted_calibration(inputs_of(images * 6))
    assert fitted(np.array(0.3)) >= fitted.threshold - 0.005  # which is rounded


def test_stand_ins_never_give_a_threshold_under_a_quarter():
    # Two boxes in ten are right at any score, and only all ten make up each image's count.
    inputs = inputs_of([(10, [(0.1 + n / 50, n % 5 == 0) for n in range(10)])] * 9)
    assert fitted_calibration(inputs).threshold < 0.25
    assert fitted_calibration(inputs, on_stand_ins=True).threshold == 0.25


def test_a_model_that_finds_nothing_keeps_its_scores():
    assert fitted_calibration(inputs_of([(3, [(0.4, False)] * 9)])) == Calibration()


def test_a_model_of_format_3_keeps_its_scores_and_its_threshold():
    """That file is the one of format 2, as commit 2354ecf saved it again."""
    older, old = (frcnn.load(Path(__file__).parents[1] / f"stored/format-{n}.safetensors") for n in (2, 3))
    assert old.detect(SAMPLE_PHOTO, 0).scores.tolist() == older.detect(SAMPLE_PHOTO, 0).scores.tolist()
    assert old.threshold == 0.5


def test_a_run_is_calibrated_and_its_ap_stays(run, shapes, detector, tmp_path):
    network = load_model(run)
    calibration, network.calibration = network.calibration, Calibration()
    assert calibration != Calibration()
    assert detector.threshold == calibration.threshold
    save_model(network, tmp_path / "raw.safetensors")
    raw = frcnn.load(tmp_path / "raw.safetensors", precision="float32")
    before, after = (frcnn.evaluate(shapes, model).summary["AP"] for model in (raw, detector))
    assert after == pytest.approx(before, abs=1e-4)
    photo = frcnn.read_dataset(shapes).split("test")[1].path
    everything = calibration(raw.detect(photo, 0).scores)
    assert detector.detect(photo).scores == pytest.approx(everything[everything >= detector.threshold])


@pytest.mark.slow
@pytest.mark.parametrize("val_split", [None, "none"])
def test_a_shy_model_with_too_few_photos_to_validate_still_counts_right(
    val_split, few_shapes, tmp_path, monkeypatch
):
    def shy(head, maps, selection):
        """Finds each bright shape with a score of 0.3, and a stray box with 0.1."""
        pixels = maps.batch.pixels[0].amin(dim=-1).numpy()
        boxes = [[x.start, y.start, x.stop, y.stop] for y, x in find_objects(label(pixels > 100)[0])]
        scores = torch.tensor([0.3] * len(boxes) + [0.1])
        found = Instances(torch.tensor([*boxes, [0, 0, 5, 5.0]]), scores, torch.zeros(len(scores), dtype=int))
        return [found[scores >= selection.threshold]]

    monkeypatch.setattr(TwoStageHead, "predict", shy)
    dataset = frcnn.read_dataset(few_shapes)
    for sample in dataset.samples:
        sample.objects["label"] = 0
    model = frcnn.train(dataset, tmp_path, epochs=1, settings=SMALL_FROZEN_MODEL, val_split=val_split)
    assert [len(model.detect(image.path)) for image in dataset] == [len(image) for image in dataset]
    assert read_header(tmp_path).calibration.threshold == model.threshold


def test_the_command_the_server_and_the_tracker_use_the_models_threshold(cli, monkeypatch):
    backend = Scripted(["cat"], [(0, 0.22, (0, 0, 0.3, 0.3)), (0, 0.1, (0.5, 0.5, 1, 1))])
    backend.threshold = 0.15
    detector = frcnn.Detector(backend)
    monkeypatch.setattr(ModelOptions, "load", lambda _: detector)
    assert len(json.loads(cli("detect", SAMPLE_PHOTO, "--json").out)["detections"]) == 1
    with serving(detector) as client:
        assert len(client.post("/detect", content=SAMPLE_PHOTO.read_bytes()).json()["detections"]) == 1
        assert client.get("/model").json()["threshold"] == 0.15
    assert frcnn.Tracker().update(detector.detect(SAMPLE_PHOTO)).seen == {"cat": 1}


TWO_GUESSES = [(0, 0.9, (0, 0, 0.5, 0.5)), (1, 0.7, (0, 0, 0.5, 0.48)), (1, 0.6, (0.6, 0.6, 1, 1))]


def test_agnostic_nms_gives_an_object_its_likeliest_class():
    backend = Scripted(["lemon", "lime"], TWO_GUESSES)
    assert frcnn.Detector(backend).detect(SAMPLE_PHOTO).names == ["lemon", "lime", "lime"]
    found = frcnn.Detector(backend, agnostic_nms=True).detect(SAMPLE_PHOTO, max_detections=2)
    assert found.scores == pytest.approx([0.9, 0.6])


@pytest.mark.parametrize(
    ("class_map", "count"), [({"lemon": "fruit", "lime": "fruit"}, 2), ({"lime": "fruit"}, 3)]
)
def test_classes_that_a_map_merges_write_each_object_once(class_map, count, tmp_path):
    found = frcnn.Detector(Scripted(["lemon", "lime"], TWO_GUESSES)).detect(SAMPLE_PHOTO)
    frcnn.write_detections([found], tmp_path, "coco", class_map=class_map)
    assert len(frcnn.read_dataset(tmp_path)[0]) == count
