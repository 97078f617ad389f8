"""The GPU path, beside the CPU's. These are skipped without a GPU."""

import warnings

import pytest
import torch

import frcnn
from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.model.runtime import agrees_with_cpu
from frcnn.training.trainer import Trainer
from shapes import SMALL_FROZEN_MODEL, SMALL_MODEL

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def test_pooling_its_gradient_and_nms_agree_with_the_cpu():
    assert agrees_with_cpu(torch.device("cuda"))


def test_a_model_finds_the_same_boxes_in_batches(shapes, run, detector):
    photos = sorted((shapes / "test").glob("*.png"))
    on_gpu = frcnn.load(run, device="cuda", precision="float32")
    for wanted, found in zip(detector.detect_many(photos), on_gpu.detect_many(photos), strict=True):
        assert found.names == wanted.names
        assert found.boxes == pytest.approx(wanted.boxes, abs=0.5)


@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
def test_no_depthwise_convolution_waits_for_cudnn_to_compile_it(precision):
    wanted = frcnn.load("builtin-fast", device="cpu", precision="float32").detect(SAMPLE_PHOTO)
    on_gpu = frcnn.load("builtin-fast", device="cuda", precision=precision)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = on_gpu.detect(SAMPLE_PHOTO)
    # MobileNetV3-Large has 15 blocks, with one in each.
    assert [event.name for event in profile.events()].count("aten::_conv_depthwise2d") == 15
    assert found.names == wanted.names
    assert found.boxes == pytest.approx(wanted.boxes, abs=0.1 if precision == "float32" else 5)


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_model_learns_in_mixed_precision(precision, shapes, tmp_path):
    options = {"epochs": 14, "device": "cuda", "precision": precision}
    detector = frcnn.train(shapes, tmp_path, preset="resnet18-fpn", settings=SMALL_MODEL, **options)
    assert frcnn.evaluate(shapes, detector).summary["AP50"] > 0.8


def test_no_step_on_cached_features_waits_for_the_host_more_than_15_times(few_shapes, tmp_path, monkeypatch):
    waits = []
    step = Trainer.step

    def counted(*given):
        """Caching and validation lie between the steps, and may wait as they like."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step(*given)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(warning.message) for warning in caught))

    monkeypatch.setattr(Trainer, "step", counted)
    frcnn.train(few_shapes, tmp_path, settings=SMALL_FROZEN_MODEL, epochs=2, device="cuda")
    assert min(waits) > 0  # or nothing was counted
    assert max(waits) <= 15
