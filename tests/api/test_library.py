"""As a library, frcnn leaves its caller's state alone."""

import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import frcnn
import settings_reference
from frcnn.model.runtime import Runtime
from shapes import SMALL_FROZEN_MODEL

MODEL = Path(__file__).parents[1] / "stored/format-2.safetensors"


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_and_loading_leave_the_generator_and_the_gradient_mode(mode, few_shapes, tmp_path):
    torch.manual_seed(123)
    state = torch.get_rng_state()
    with mode():
        frcnn.train(few_shapes, tmp_path, epochs=1, settings=SMALL_FROZEN_MODEL)
        assert not torch.is_grad_enabled()
    frcnn.load(MODEL).detect(few_shapes / "test/test0.png")
    assert torch.equal(torch.get_rng_state(), state)


def test_importing_draws_no_random_number():
    program = (
        "import random\nstate = random.getstate()\nfrom frcnn import *\nassert random.getstate() == state"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ctrl_c_while_the_libraries_load_prints_no_traceback():
    command = [sys.executable, "-X", "importtime", "-m", "frcnn", "--version"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "numpy" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode


def test_the_settings_reference_is_that_of_the_code():
    assert settings_reference.PAGE.read_text("utf-8") == settings_reference.page()


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_is_off_only_while_float32_runs_on_a_gpu(allowed, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "allow_tf32", allowed)
    monkeypatch.setattr("frcnn.model.runtime._named_device", torch.device)  # so that no GPU is needed
    runtime = Runtime.choose("cuda", "float32")
    assert cudnn.allow_tf32 == allowed
    with pytest.raises(KeyboardInterrupt), warnings.catch_warnings(action="ignore"), runtime.autocast():
        assert cudnn.conv.fp32_precision != "tf32"
        torch.conv2d(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3))  # which reads that setting
        raise KeyboardInterrupt
    assert cudnn.allow_tf32 == allowed
