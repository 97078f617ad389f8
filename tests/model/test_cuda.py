"""The GPU path, beside the CPU's. These are skipped without a GPU."""

import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import frcnn
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.data.images import read_image
from frcnn.model.graphs import runs_in_fixed_shapes
from frcnn.model.runtime import agrees_with_cpu
from frcnn.training.card_trainer import CardTrainer
from shapes import SMALL_DENSE_MODEL, SMALL_FROZEN_MODEL, SMALL_MODEL

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def test_pooling_its_gradient_and_nms_agree_with_the_cpu():
    assert agrees_with_cpu(torch.device("cuda"))


def test_a_model_finds_the_same_boxes_in_batches(shapes, run, detector):
    photos = sorted((shapes / "test").glob("*.png"))
    on_gpu = frcnn.load(run, device="cuda", precision="float32")
    for wanted, found in zip(detector.detect_many(photos), on_gpu.detect_many(photos), strict=True):
        assert found.names == wanted.names
        assert found.boxes == pytest.approx(wanted.boxes, abs=1)  # Pillow rounds once more as it resizes


@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
def test_no_depthwise_convolution_waits_for_cudnn_to_compile_it(precision):
    wanted = frcnn.load("builtin-fast", device="cpu", precision="float32").detect(SAMPLE_PHOTO)
    on_gpu = frcnn.load("builtin-fast", device="cuda", precision=precision)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = on_gpu.detect(SAMPLE_PHOTO)
    # MobileNetV3-Large has 15 blocks, with one in each.
    assert [event.name for event in profile.events()].count("aten::_conv_depthwise2d") == 15
    assert found.names == wanted.names
    assert found.boxes == pytest.approx(wanted.boxes, abs=1 if precision == "float32" else 5)


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_model_learns_in_mixed_precision(precision, shapes, tmp_path):
    options = {"epochs": 14, "device": "cuda", "precision": precision}
    detector = frcnn.train(shapes, tmp_path, preset="resnet18-fpn", settings=SMALL_MODEL, **options)
    assert frcnn.evaluate(shapes, detector).summary["AP50"] > 0.8


def waits_in(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_the_kernel_of_nms_can_be_used():
    assert runs_in_fixed_shapes(torch.device("cuda", 0))


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_a_graph_finds_the_cpus_boxes_and_waits_once(precision, caplog):
    photos = [read_image(SAMPLE_PHOTO), read_image(SAMPLE_PHOTO).transpose(Image.Transpose.FLIP_LEFT_RIGHT)]
    on_cpu = frcnn.load("builtin-fast", device="cpu", precision="float32")
    on_gpu = frcnn.load("builtin-fast", device="cuda", precision=precision)
    for photo in 4 * photos:
        assert on_gpu.detect(photo).boxes == pytest.approx(on_cpu.detect(photo).boxes, abs=5)
    assert waits_in(on_gpu.detect, photos[0]) == 1
    assert waits_in(on_gpu.detect, torch.from_numpy(np.array(photos[0])).cuda()) == 1
    assert "CUDA graph" not in caplog.text


@pytest.mark.parametrize(
    ("preset", "settings"), [("dinov2-small", SMALL_FROZEN_MODEL), ("fast", SMALL_DENSE_MODEL)]
)
def test_the_worst_step_waits_only_to_read_the_losses_of_its_epoch(
    preset, settings, shapes, tmp_path, monkeypatch, caplog
):
    waits = []
    step = CardTrainer.step
    monkeypatch.setattr(CardTrainer, "step", lambda *given: waits.append(waits_in(step, *given)))
    changes = settings | {"augmentation.zoom": 1}  # so that the first epochs capture every shape
    frcnn.train(shapes, tmp_path, preset=preset, settings=changes, epochs=6, device="cuda")
    last_epoch = waits[-24:]
    assert max(last_epoch) == 1
    assert sum(last_epoch) <= 3
    assert "CUDA graph" not in caplog.text
