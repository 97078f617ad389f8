"""What a run hands on: its records to hooks, and its best thresholds to the model."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import frcnn
from frcnn.training import validation
from frcnn.training.hooks import OnEpoch
from shapes import CLASSES, SMALL_FROZEN_MODEL


def train(data, out, **options):
    return frcnn.train(data, out, settings=SMALL_FROZEN_MODEL, device="cpu", precision="float32", **options)


def log_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_hooks_see_every_record_across_a_resume_and_can_end_the_run(few_shapes, tmp_path):
    def fail(record):
        if record["epoch"] == 2:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        train(few_shapes, tmp_path, epochs=9, on_epoch=fail, log="tensorboard")
    seen = []

    def watch(record):
        seen.append(dict(record))
        return record.pop("epoch") == 3  # which must not reach the run's own record

    train(few_shapes, tmp_path, epochs=9, on_epoch=watch, log="TensorBoard", resume=True)
    assert [record["epoch"] for record in seen] == [1, 2, 3]
    assert seen == log_of(tmp_path)
    assert (tmp_path / "curves.png").exists()
    assert not (tmp_path / "frcnn-resume").exists()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "val_loss", "AP"):
        assert [event.step for event in events.Scalars(name)] == [8, 16, 24]
        values = [event.value for event in events.Scalars(name)]
        assert values == pytest.approx([record[name] for record in seen], abs=1e-5)


def test_a_run_that_is_ended_between_validations_scores_its_last_weights(few_shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "FOR_VALIDATION", 1e-9)  # only the first epoch has time for it
    detector = train(few_shapes, tmp_path, minutes=60, on_epoch=lambda record: "AP" not in record)
    logged = [(record["epoch"], "AP" in record) for record in log_of(tmp_path)]
    assert logged == [(1, True), (2, False), (2, True)]
    # However little it has learned, it was validated, so it has an answer for "best".
    assert detector.detect(np.zeros((32, 32, 3), np.uint8), "best").classes == CLASSES


@pytest.mark.parametrize(
    ("answer", "stops"), [(True, True), (np.True_, True), (None, False), (False, False), (120, False)]
)
def test_only_true_stops_a_run(answer, stops):
    assert OnEpoch(lambda record: answer).asks_to_stop({"loss": 1}) is stops


def test_stop_iteration_stops_a_run_too():
    assert OnEpoch(lambda record: next(iter([]))).asks_to_stop({"loss": 1})


def test_a_hook_that_cannot_work_is_refused_before_the_run(few_shapes, tmp_path, cli, monkeypatch):
    out = tmp_path / "run"
    with pytest.raises(frcnn.FrcnnError, match="on_epoch must be a function"):
        train(few_shapes, out, on_epoch=[print])
    assert "use on_epoch" in cli("train", few_shapes, "--out", out, "--log", "wandb").err
    assert not out.exists()
    (tmp_path / "tensorboard").write_text("mine")
    assert "where a folder is" in cli("train", few_shapes, "--out", tmp_path, "--log", "tensorboard").err
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "needs tensorboard" in cli("train", few_shapes, "--out", out, "--log", "tensorboard").err


def test_no_threshold_has_a_better_f1_in_validation_than_the_stored_one(shapes, detector):
    val = frcnn.read_dataset(shapes).split("val")
    paths = [image.path for image in val]
    everything = frcnn.evaluate(val, list(detector.detect_many(paths, 0.001)))
    kept = frcnn.evaluate(val, list(detector.detect_many(paths, "best")))
    assert tuple(detector.best_thresholds) == CLASSES
    for name, curve in everything.curves.items():
        assert kept.curves[name].at(0).f1 == max(curve.at(score).f1 for score in curve.scores)


@pytest.mark.parametrize("model", ["format-2.safetensors", "fc42612/model.onnx"])
def test_an_older_model_says_that_it_has_no_best_thresholds(model):
    detector = frcnn.load(Path(__file__).parents[1] / "stored" / model)
    assert detector.best_thresholds == {}
    with pytest.raises(frcnn.FrcnnError, match="trained with a validation split"):
        detector.detect_many([], "best")
