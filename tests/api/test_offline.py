"""With its weights cached, frcnn connects to nothing, and leaves its host's settings alone."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn
from typer.main import get_command

from clips import picture_of, write_clip
from firefox import wait_for
from frcnn.cli import app_for
from frcnn.weights import hub
from shapes import SMALL_FROZEN_MODEL, as_options

HOST = """
import json, logging, sys, torch, torch.onnx
from frcnn.cli import main

def settings():
    levels = [logging.getLogger(name).level for name in ("", "torch.onnx", "onnx_ir")]
    logs = levels, logging.root.manager.disable, list(logging.root.handlers)
    cudnn = torch.backends.cudnn
    numbers = torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
    return logs, numbers, cudnn.allow_tf32, cudnn.benchmark, torch.is_grad_enabled()

logging.disable(logging.DEBUG)
before = settings()
for command in json.loads(sys.argv[1]):
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as stop:
        assert not stop.code or command[0] == "serve", command
    assert settings() == before, command
"""


@pytest.fixture
def offline(tmp_path):
    """The environment of a process whose connections are refused, and listed in `refused.txt`."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("refusing a native library's connections needs Linux and a C compiler")
    source = Path(__file__).with_name("refuse_connections.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "refuse.so", source, "-ldl"], check=True)
    (tmp_path / "refused.txt").touch()
    # Not the rest, by which libraries recognise a test or a CI machine and keep quiet.
    kept = {name: value for name, value in os.environ.items() if name.startswith(("PATH", "PYTHON", "OMP_"))}
    return kept | {
        "HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": hub.constants.HF_HUB_CACHE,
        "FRCNN_HOME": str(hub.home()),
        "LD_PRELOAD": str(tmp_path / "refuse.so"),
        "REFUSED_CONNECTIONS": str(tmp_path / "refused.txt"),
    }


def test_a_connection_would_be_noticed(offline, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = f"import socket; assert socket.socket().connect_ex({listener.getsockname()})"
        subprocess.run([sys.executable, "-c", program], env=offline, check=True)
    assert (tmp_path / "refused.txt").read_text() == "connect 127.0.0.1\n"


def command_names(group, prefix=""):
    for name, command in group.commands.items():
        yield from command_names(command, f"{name} ") if hasattr(command, "commands") else [prefix + name]


@pytest.mark.slow
def test_no_command_tries_to_connect(offline, few_shapes, tmp_path):
    for backbone in ("facebook/dinov2-small", "timm/resnet18.a1_in1k"):
        hub.fetch(backbone)
    shutil.copytree(few_shapes, tmp_path / "data")
    photo = Path(shutil.copy(few_shapes / "test/test0.png", tmp_path / "photo.png"))
    write_clip(tmp_path / "clip.mp4", [picture_of()] * 2)
    peer = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=2)
    torch.save(peer.state_dict(), tmp_path / "peer.pth")
    proposal = {"class": "object", "score": 1, "box": [0, 0, 9, 9]}
    images = ({"image": f"test{number}.png", "detections": [proposal]} for number in range(2))
    (tmp_path / "boxes.jsonl").write_text("\n".join(map(json.dumps, images)))
    small = as_options(SMALL_FROZEN_MODEL)
    resnet = as_options({"input.long_side": 64, "neck.channels": 8, "head.box_head.width": 8})
    commands = {
        "data check": ["data"],
        "data stats": ["data", "--out=stats.png"],
        "data show": ["data", "--out=shown"],
        "data convert": ["data", "--to=voc", "--out=voc"],
        "train": ["data", "--out=run", "--preset=resnet18-fpn", "--epochs=1", "--log=tensorboard", *resnet],
        "export": ["--model=builtin-fast", "--fixed=1x64x64", "--int8", "--data=data", "--out=model.onnx"],
        "detect": ["photo.png", "clip.mp4", "--size=56", "--out=drawn"],
        "evaluate": ["data", "--model=run", "--report=report.html"],
        "data review": ["data", "--model=run", "--out=review"],
        "data next": ["photo.png", "--model=run"],
        "import": ["peer.pth", "--preset=fasterrcnn_mobilenet_v3_large_320_fpn", "--out=peer.safetensors"],
        "info": ["--backbone=resnet18"],
        "bench": ["--model=run", "--repeats=1"],
        "steps": ["photo.png", "--model=run"],
        "propose": ["photo.png", "--method=selective-search", "--count=1"],
        "recall": ["data", "boxes.jsonl"],
        "tables": ["data", "--out=tables", "--preset=dinov2-small", "--only=noise", "--epochs=1", *small],
        "serve": ["--model=model.onnx", "--port=0"],
    }
    labelling = [sys.executable, "-m", "frcnn", "label", "photo.png", "--out=labels", "--port=0"]
    assert {*commands, "label"} == set(command_names(get_command(app_for())))
    lines = json.dumps([[*name.split(), *arguments] for name, arguments in commands.items()])
    with subprocess.Popen(
        [sys.executable, "-c", HOST, lines], cwd=tmp_path, env=offline, stderr=subprocess.PIPE, text=True
    ) as host:
        try:
            messages = ""
            while "Serving on" not in (line := host.stderr.readline()):
                assert line, messages
                messages += line
            with httpx.Client(base_url=line.split()[-1], trust_env=False, timeout=60) as client:
                client.post("/detect", content=photo.read_bytes()).raise_for_status()
                # The pages that FastAPI would add make the browser fetch scripts from elsewhere.
                assert {client.get(page).status_code for page in ("/docs", "/redoc")} == {404}
            host.send_signal(signal.SIGINT)
            assert "Traceback" not in host.communicate(timeout=60)[1]
        finally:
            host.kill()
    with subprocess.Popen(
        [*labelling, "--model=model.onnx"], cwd=tmp_path, env=offline, stderr=subprocess.PIPE, text=True
    ) as host:
        try:
            address = host.stderr.readline().split()[-1]
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                wait_for(lambda: not client.post("/api/next").json()["waiting"])
        finally:
            host.kill()
    assert (tmp_path / "refused.txt").read_text() == ""
    # ONNX Runtime keeps an identifier and its unsent reports there.
    assert not list((tmp_path / "home").rglob("Microsoft"))
