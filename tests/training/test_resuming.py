"""Runs that are stopped, killed or short of disk."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file

import frcnn
from frcnn.model.backbones.base import Backbone
from frcnn.structures.provenance import file_digests, split_digests
from frcnn.training import checkpoint as checkpoints
from frcnn.training.optimiser import OptimizerStep
from frcnn.weights.model_file import read_header
from layouts import write_voc, write_yolo
from shapes import HOLDING_OUT, SMALL_FROZEN_MODEL, SMALL_MASK_HEAD, SMALL_MODEL, as_options

MODELS = {"dinov2-small": SMALL_FROZEN_MODEL, "resnet18-fpn": SMALL_MODEL}


def train(data, out, preset="dinov2-small", **options):
    options = {"epochs": 4, "seed": 5, "settings": MODELS[preset], "resume": True, "device": "cpu"} | options
    frcnn.train(data, out, preset=preset, **options)


def outcome(run):
    records = [json.loads(line) | {"seconds": 0} for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {name: tensor.tolist() for name, tensor in load_file(run / "model.safetensors").items()}, records


@pytest.fixture
def at_step(monkeypatch):
    """Does something in chosen steps, counted from 0 over all runs, and gives the count of steps so far."""

    def install(action, *chosen):
        steps, step = count(), OptimizerStep.step

        def watched(*given):
            if next(steps) in chosen:
                action()
            return step(*given)

        monkeypatch.setattr(OptimizerStep, "step", watched)
        return steps

    return install


@pytest.fixture
def stopped(few_shapes, tmp_path, at_step):
    """A copy of the data, and a run on it that was stopped."""
    data = shutil.copytree(few_shapes, tmp_path / "data")
    at_step(lambda: signal.raise_signal(signal.SIGINT), 2)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "run")
    return data, tmp_path / "run"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "number"), [("dinov2-small", signal.SIGINT), ("resnet18-fpn", signal.SIGTERM)]
)
def test_a_signal_saves_and_the_run_goes_on_bit_for_bit(
    preset, number, few_shapes, tmp_path, at_step, capsys
):
    steps = at_step(None)
    train(few_shapes, tmp_path / "whole", preset)
    total, steps = next(steps), at_step(lambda: signal.raise_signal(number), 0, 3, 4)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train(few_shapes, tmp_path / "cut", preset)
        assert "repeat the command with --resume" in capsys.readouterr().err
    train(few_shapes, tmp_path / "cut", preset)
    train(few_shapes, tmp_path / "cut", preset)  # which finds it finished
    assert next(steps) == total
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")
    assert not (tmp_path / "cut/frcnn-resume").exists()


@pytest.mark.slow
def test_a_multi_scale_run_with_masks_goes_on_bit_for_bit(few_outlined, tmp_path, at_step):
    scales = {"augmentation.scales": [0.5, 1]}
    options = {"epochs": 4, "settings": SMALL_FROZEN_MODEL | SMALL_MASK_HEAD | scales}
    train(few_outlined, tmp_path / "whole", **options)
    at_step(lambda: signal.raise_signal(signal.SIGINT), 2)
    with pytest.raises(KeyboardInterrupt):
        train(few_outlined, tmp_path / "cut", **options)
    train(few_outlined, tmp_path / "cut", **options)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")
    assert "head_mask" in outcome(tmp_path / "cut")[1][-1]


@pytest.mark.slow
def test_checkpoints_go_by_the_clock_and_not_by_the_epoch(few_shapes, tmp_path, monkeypatch):
    written, write = [], checkpoints.write_checkpoint
    monkeypatch.setattr(
        checkpoints, "write_checkpoint", lambda *given: (written.append(given), write(*given))
    )
    for seconds, wanted in ((1000, 1), (0, 4 * 2 - 1)):  # after the first step, or after each but the last
        written.clear()
        changes = {"checkpoint_seconds": seconds, "repeat_factor_threshold": 0}
        train(few_shapes, tmp_path / str(seconds), settings=SMALL_FROZEN_MODEL | changes)
        assert len(written) == wanted


def test_a_resumed_run_finds_all_its_features(stopped, monkeypatch):
    monkeypatch.setattr("frcnn.training.calibrating._stand_ins", lambda *_: {})  # which are never cached
    monkeypatch.setattr(Backbone, "forward", lambda *_: pytest.fail("the backbone ran again"))
    train(*stopped)


@pytest.mark.slow
@pytest.mark.parametrize("preset", MODELS)
def test_workers_change_nothing_even_across_a_stop(preset, few_shapes, tmp_path, at_step):
    train(few_shapes, tmp_path / "alone", preset, settings=MODELS[preset] | {"workers": 0})
    at_step(lambda: signal.raise_signal(signal.SIGINT), 2)
    with pytest.raises(KeyboardInterrupt):
        train(few_shapes, tmp_path / "helped", preset, settings=MODELS[preset] | {"workers": 2})
    train(few_shapes, tmp_path / "helped", preset, settings=MODELS[preset] | {"workers": 1})
    assert outcome(tmp_path / "helped") == outcome(tmp_path / "alone")
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_killed_run_goes_on_from_its_checkpoint(shapes, tmp_path):
    def start(name):
        options = ["--epochs=2", "--seed=5", "--resume", "--val-split=none", *as_options(SMALL_FROZEN_MODEL)]
        options.append("--set=checkpoint_seconds=0.05")
        command = [
            sys.executable,
            "-m",
            "frcnn",
            "train",
            shapes / "test",
            "--out",
            tmp_path / name,
            "--device=cpu",
            *options,
        ]
        return subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )

    with start("whole"), start("cut") as cut:
        while not (tmp_path / "cut/frcnn-resume/checkpoint.pt").exists():
            assert cut.poll() is None
            time.sleep(0.01)
        time.sleep(0.1)
        cut.kill()
        with start("cut") as again:
            assert "Going on from" in again.stderr.read()
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": False}, "an unfinished run, which --resume continues"),
        ({"seed": 6}, "seed = 5, not 6"),
        ({"epochs": 9}, "epochs = 4, not 9"),
        ({"settings": SMALL_FROZEN_MODEL | {"head.box_head.width": 8}}, "head.box_head.width = 32, not 8"),
    ],
)
def test_other_settings_are_refused_by_name(options, message, stopped):
    with pytest.raises(frcnn.FrcnnError, match=message):
        train(*stopped, **options)


def test_other_data_is_refused_by_name(stopped):
    labels = json.loads((stopped[0] / "train/labels.json").read_text())
    labels["annotations"][0]["bbox"][0] += 1
    (stopped[0] / "train/labels.json").write_text(json.dumps(labels))
    with pytest.raises(
        frcnn.FrcnnError, match=rf"train{labels['annotations'][0]['image_id']}\.png or its labels"
    ):
        train(*stopped)


def test_a_finished_run_says_that_it_has_not_learned_from_changed_data(stopped, caplog):
    for _ in range(2):
        train(*stopped)
    assert "the data differs" not in caplog.text
    Image.new("RGB", (160, 96)).save(stopped[0] / "train/train0.png")
    train(*stopped)
    assert "the data differs" in caplog.text


KILLED_IN_ITS_FIRST_STEP = """
import multiprocessing, signal
from frcnn.cli import main
from frcnn.training.optimiser import OptimizerStep

def die(*_):
    assert len(multiprocessing.active_children()) >= 2
    signal.raise_signal(signal.SIGKILL)
OptimizerStep.step = die
main()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit the pipe")
def test_the_workers_of_a_killed_run_end_with_it(shapes, tmp_path):
    # The workers inherit the pipe, which closes only when the last of them has ended.
    reader, writer = multiprocessing.Pipe(duplex=False)
    # A new interpreter, since a fork of this one cannot train once autograd has started its threads here.
    command = [sys.executable, "-c", KILLED_IN_ITS_FIRST_STEP, "train", shapes / "val", "--out", tmp_path]
    command += ["--preset=resnet18-fpn", "--epochs=4", "--device=cpu"]
    command += as_options(SMALL_MODEL | {"workers": 2})
    done = subprocess.run(command, pass_fds=[writer.fileno()], timeout=300)
    writer.close()
    assert done.returncode == -signal.SIGKILL
    assert reader.poll(3)  # PyTorch's own watchdog looks only every five seconds


@pytest.mark.slow
def test_a_damaged_checkpoint_is_refused_and_a_damaged_cache_is_mended(stopped, tmp_path, caplog):
    checkpoint = stopped[1] / "frcnn-resume/checkpoint.pt"
    whole = checkpoint.read_bytes()
    checkpoint.write_bytes(whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:])
    with pytest.raises(frcnn.FrcnnError, match=r"checkpoint\.pt is damaged"):
        train(*stopped)
    checkpoint.write_bytes(whole)
    cached = next(stopped[1].rglob("features/*"))
    cached.write_bytes(cached.read_bytes()[:-50] + bytes(50))
    train(*stopped)
    assert f"{cached.name} is damaged" in caplog.text
    train(stopped[0], tmp_path / "whole")
    assert outcome(stopped[1]) == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_good_files(few_shapes, tmp_path, at_step, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        at_step(lambda: patch.setattr(os, "fsync", full), 4)
        with pytest.raises(OSError, match=r"(safetensors|pt) could not be written: No space"):
            train(few_shapes, tmp_path)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "model.safetensors").values())
    train(few_shapes, tmp_path)
    assert [record["epoch"] for record in outcome(tmp_path)[1]] == [1, 2, 3, 4]


def lose(path, how):
    if how == "deleted":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:200])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["deleted", "damaged"])
def test_an_image_that_is_lost_in_mid_run_is_named_and_skipped(how, few_shapes, tmp_path, at_step, caplog):
    data = shutil.copytree(few_shapes, tmp_path / "data")
    at_step(lambda: [lose(data / name, how) for name in ("train/train3.png", "val/val1.png")], 1)
    train(data, tmp_path / "run", "resnet18-fpn")
    assert [record["epoch"] for record in outcome(tmp_path / "run")[1]] == [1, 2, 3, 4]
    assert (caplog.text.count("train3.png"), caplog.text.count("val1.png")) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"input.tile": 100}])
@pytest.mark.parametrize("how", ["deleted", "damaged"])
def test_a_run_goes_on_without_an_image_that_was_lost_while_it_stood(how, changes, tmp_path, at_step, caplog):
    # In this format a lost image vanishes from the dataset, and without splits the others are dealt out anew.
    write_yolo(tmp_path / "data", {f"i{number}": [("cat", 10, 10, 30 + number, 50)] for number in range(12)})
    for number in range(12):
        Image.new("RGB", (200, 160), (number, 0, 0)).save(
            tmp_path / f"data/i{number}.jpg", comment=str(number)
        )
    at_step(lambda: signal.raise_signal(signal.SIGINT), 1)
    with pytest.raises(KeyboardInterrupt):
        train(
            tmp_path / "data", tmp_path / "run", settings=SMALL_FROZEN_MODEL | HOLDING_OUT | changes, epochs=2
        )
    validated = json.loads((tmp_path / "run/settings.json").read_text())["validation_images"]
    lost = next(
        n
        for n in range(12)
        if not any(Path(path).name.startswith((f"i{n}.", f"i{n}-")) for path in validated)
    )
    lose(tmp_path / f"data/i{lost}.jpg", how)
    train(tmp_path / "data", tmp_path / "run", settings=SMALL_FROZEN_MODEL | HOLDING_OUT | changes, epochs=2)
    assert outcome(tmp_path / "run")[1][-1]["epoch"] == 2
    assert f"i{lost}.jpg" in caplog.text
    # The pictures are of validation images, and so show that those are still the same.
    drawn = {path.stem.partition("-")[2] for path in (tmp_path / "run/predictions").iterdir()}
    assert drawn <= {Path(path).stem[:60] for path in validated}
    held_out = {tmp_path / "data" / f"{Path(path).stem.partition('-')[0]}.jpg" for path in validated}
    assert set(file_digests(held_out)) <= split_digests(read_header(tmp_path / "run").provenance.held_out)


@pytest.mark.slow
def test_a_run_whose_images_all_vanish_stops_and_can_go_on(few_shapes, tmp_path, at_step):
    data = shutil.copytree(few_shapes, tmp_path / "data")
    at_step(lambda: data.rename(tmp_path / "away"), 1)
    with pytest.raises(frcnn.FrcnnError, match="most of the images can no longer be read"):
        train(data, tmp_path / "run", "resnet18-fpn")
    (tmp_path / "away").rename(data)
    train(data, tmp_path / "run", "resnet18-fpn")
    assert outcome(tmp_path / "run")[1][-1]["epoch"] == 4


def test_a_file_name_that_is_not_utf_8_survives_a_stop(tmp_path, at_step, caplog):
    caplog.set_level("ERROR", "frcnn")  # pytest-xdist cannot pass on a captured warning with such a name
    write_voc(tmp_path / "data", {f"caf\udce9{number}": [("cat", 10, 10, 50, 50)] for number in range(8)})
    at_step(lambda: signal.raise_signal(signal.SIGINT), 1)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "data", tmp_path / "run")
    train(tmp_path / "data", tmp_path / "run")
    assert len(outcome(tmp_path / "run")[1]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("resume", [False, True])
def test_a_second_training_cannot_enter_a_live_runs_folder(resume, few_shapes, tmp_path, at_step):
    def intrude():
        with pytest.raises(frcnn.FrcnnError, match="another training is running"):
            train(few_shapes, tmp_path, resume=resume)

    steps = at_step(intrude, 0, 3)
    train(few_shapes, tmp_path)
    assert next(steps) > 3
    assert len(outcome(tmp_path)[1]) == 4


def test_a_run_that_failed_before_its_first_step_does_not_block_its_folder(few_shapes, tmp_path):
    (tmp_path / "taken").write_text("a file, where the cache's folder should be")
    with pytest.raises(OSError, match="taken"):
        train(
            few_shapes,
            tmp_path / "run",
            settings=SMALL_FROZEN_MODEL | {"cache.folder": str(tmp_path / "taken")},
        )
    train(few_shapes, tmp_path / "run", resume=False)
    assert len(outcome(tmp_path / "run")[1]) == 4
