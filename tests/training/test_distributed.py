"""Two processes over gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.model.network import Network
from networks import noise, target
from shapes import SMALL_FROZEN_MODEL, SMALL_MASK_HEAD, SMALL_MODEL, as_options

# Trains, and then evaluates and detects. Each process keeps its own weights from the end of its trainer,
# and notes whether gloo has worker threads then, and at the last moment before Python shuts down.
MEMBER = """
import atexit, contextlib, json, os, pathlib, sys, time, torch
from frcnn.cli import main
from frcnn.training.trainer import Trainer

def gloo_has_workers():
    for thread in os.listdir("/proc/self/task") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # of a thread that has just ended
            if "gloo_runloop" in pathlib.Path(f"/proc/self/task/{thread}/comm").read_text():
                return True
    return False

def note_workers(moment):
    pathlib.Path(f"{moment}{os.environ['RANK']}.txt").write_text(str(gloo_has_workers()))

@atexit.register
def at_last():
    deadline = time.monotonic() + 20  # Linux lists a joined thread for a moment longer
    while gloo_has_workers() and time.monotonic() < deadline:
        time.sleep(0.01)
    note_workers("exit")

run = Trainer.run
def keeping(trainer, *given):
    run(trainer, *given)
    trainer.garbage_cycle = trainer  # so that only the garbage collector frees it
    note_workers("training")
    torch.save(trainer.network.state_dict(), f"weights{os.environ['RANK']}.pt")
Trainer.run = keeping
for number, command in enumerate(json.loads(sys.argv[1])):
    sys.argv[1:] = command
    with open(f"out{number}.txt", "a") as file, contextlib.redirect_stdout(file):
        try:
            main()
        except SystemExit as stop:
            assert not stop.code
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def test_two_processes_train_evaluate_and_detect_as_one(shapes, run, tmp_path, cli):
    (tmp_path / "member.py").write_text(MEMBER)
    commands = [
        [
            "train",
            shapes,
            "--out",
            tmp_path / "run",
            "--preset=resnet18-fpn",
            f"--weights={run}",
            "--epochs=2",
            *as_options(SMALL_MODEL),
        ],
        ["evaluate", shapes, "--model", tmp_path / "run", "--json"],
        ["detect", shapes / "test", "--model", tmp_path / "run", "--json"],
    ]
    commands = [[*map(str, command), "--device=cpu", "--precision=float32"] for command in commands]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [*torchrun, f"--master-port={free_port()}", "member.py", json.dumps(commands)],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert "find_unused_parameters" not in done.stderr

    if sys.platform == "linux":  # a worker of gloo's that outlives Python aborts the process now and then
        for rank in (0, 1):
            assert (tmp_path / f"training{rank}.txt").read_text() == "True"
            assert (tmp_path / f"exit{rank}.txt").read_text() == "False"
    torch.testing.assert_close(
        *(torch.load(tmp_path / f"weights{rank}.pt") for rank in (0, 1)), atol=0, rtol=0
    )
    assert json.loads((tmp_path / "run/settings.json").read_text())["training_images"] == 96
    assert (tmp_path / "out0.txt").read_text().count("model.safetensors") == 1
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as under torchrun, so that sums are taken in the same order
    try:
        for number in (1, 2):
            assert (tmp_path / f"out{number}.txt").read_text() == cli(*commands[number]).out
        validated = frcnn.evaluate(
            shapes, frcnn.load(tmp_path / "run", device="cpu", precision="float32"), split="val"
        )
    finally:
        torch.set_num_threads(threads)
    records = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert max(record["AP"] for record in records) == round(validated.summary["AP"], 5)
    assert validated.summary["AP50"] > 0.7


@pytest.mark.slow
def test_a_dead_process_ends_the_other_and_the_run_can_go_on(few_outlined, tmp_path):
    def start():
        # Without torchrun, which would end the survivor itself.
        shared = os.environ | {
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "OMP_NUM_THREADS": "1",
        }
        command = [
            sys.executable,
            "-m",
            "frcnn",
            "train",
            few_outlined,
            "--out",
            tmp_path,
            "--device=cpu",
            "--resume",
        ]
        command += ["--epochs=6", "--set=batch_size=1", *as_options(SMALL_FROZEN_MODEL | SMALL_MASK_HEAD)]
        return [
            subprocess.Popen(command, env=shared | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
            for rank in "01"
        ]

    first, other = start()
    try:
        while not (tmp_path / "frcnn-resume/checkpoint.pt").exists():
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.01)
        other.kill()
        messages = first.communicate(timeout=60)[1]
        assert (first.returncode, "Traceback" in messages) == (1, False)
        assert "another has ended" in messages
        first, other = start()
        assert "Going on from" in first.communicate(timeout=200)[1]
        assert (first.returncode, other.wait(60)) == (0, 0)
    finally:
        first.kill()
        other.kill()
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "model.safetensors").values())


@pytest.mark.slow
def test_two_processes_train_although_some_parameters_get_no_gradient(few_shapes, tmp_path):
    # Without an RPN, nothing reads the second of the neck's two levels at one stride.
    settings = {
        "backbone": {"architecture": "mobilenet_v3_large", "weights": "", "layers": [3, 4]},
        "head.anchors.sizes": [[32], [48]],
        "head.proposals.method": "windows",
        "input.long_side": 64,
        "neck.channels": 8,
        "head.box_head.width": 16,
        "batch_size": 2,
        "fits_data": False,
    }
    network = Network(with_changes(PRESETS["resnet18-fpn"], settings).model, ["a"])
    sum(network.losses(noise(64, 64, target([[5, 5, 40, 40]])), torch.Generator()).values()).backward()
    assert network.neck.outputs[1].weight.grad is None

    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    options = ["--preset=resnet18-fpn", "--epochs=2", "--device=cpu", *as_options(settings)]
    subprocess.run(
        [sys.executable, *torchrun, "-m", "frcnn", "train", few_shapes, "--out", tmp_path, *options],
        check=True,
        timeout=300,
    )
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["epoch"] == 2


# One card is refused, and a card each is not. Then rank 0 works for longer than the group's timeout.
WAITING = """
import datetime, os, time, pytest, torch.distributed as dist
import frcnn
from frcnn.api.distributed import join_process_group

with pytest.raises(frcnn.FrcnnError, match="cuda:0 would put several processes on one card"):
    frcnn.train("data", "run", device="cuda:0")
group = join_process_group(f"cuda:{os.environ['RANK']}")
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["RANK"]
join_process_group("cuda:0")

dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))
assert group.from_rank_zero(lambda: time.sleep(1) or "done") == "done"
"""


@pytest.mark.slow
def test_processes_share_no_card_and_wait_for_rank_zero_as_long_as_it_takes(tmp_path):
    shared = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-c", WAITING]
    members = [subprocess.Popen(command, cwd=tmp_path, env=shared | {"RANK": rank}) for rank in "01"]
    try:
        assert [member.wait(200) for member in members] == [0, 0]
    finally:
        for member in members:
            member.kill()
