"""What is left of a video and a table when the command is stopped, is killed, or runs out of room."""

import errno
import os
import shutil
import signal
from fractions import Fraction
from itertools import count
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import frcnn
from clips import RED, ColourBackend, colour_detector, frames_of, picture_of, write_clip
from frcnn.cli.options import ModelOptions
from frcnn.video.writer import video_writer
from full_disk import room_for

COUNT = 75
ROOM = {".mp4": 6000, ".csv": 2500, ".txt": 1500}
OUTPUTS = {"clip.mp4": [], "detections.csv": ["--format", "csv"], "clip.txt": ["--format", "mot"]}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    pictures = [picture_of((RED, 20 + 2 * n, 60)) for n in range(COUNT)]
    return write_clip(tmp_path_factory.mktemp("clips") / "clip.mp4", pictures)


@pytest.fixture(autouse=True)
def workplace(monkeypatch, tmp_path):
    monkeypatch.setattr(ModelOptions, "load", lambda _: colour_detector())
    monkeypatch.chdir(tmp_path)


def at_frame(number, action, monkeypatch):
    calls, detect = count(), ColourBackend.detect
    monkeypatch.setattr(
        ColourBackend, "detect", lambda *given: (next(calls) == number and action(), detect(*given))[1]
    )


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def length_of(path):
    """The number of frames, each of which has one row in a table."""
    if path.suffix == ".mp4":
        return len(frames_of(path))
    assert path.read_text().endswith("\n")
    return len(path.read_text().splitlines()) - (path.suffix == ".csv")


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("fault", ["SIGINT", "SIGTERM", "SIGKILL", "full disk"])
def test_what_is_left_is_usable_and_partial_and_the_same_command_finishes(
    fault, name, clip, cli, monkeypatch
):
    command = ["detect", shutil.copy(clip, "clip.mp4"), *OUTPUTS[name], "--out", "out"]
    whole = Path("out", name)
    partial = whole.with_stem(f"{whole.stem}.partial")
    if fault == "SIGKILL":  # which leaves what is on the disk at that moment
        left = {}
        at_frame(60, lambda: left.update(files_in("out")), monkeypatch)
        cli(*command)
        whole.unlink()
        for left_name, content in left.items():
            Path("out", left_name).write_bytes(content)
    elif fault == "full disk":
        with room_for(ROOM[whole.suffix]):
            done = cli(*command)
        assert done.status == 1
        assert f"{partial} could not be written: {os.strerror(errno.EFBIG)}" in done.err
    else:
        number = signal.Signals[fault]
        handler = signal.signal(number, signal.default_int_handler)  # or a failure would end the tests
        at_frame(60, lambda: signal.raise_signal(number), monkeypatch)
        done = cli(*command)
        signal.signal(number, handler)
        assert (done.status, str(partial) in done.err, length_of(partial)) == (128 + number, True, 60)
        assert "Distinct objects in clip.mp4 before the stop: 1 red" in done.out + done.err
    assert list(files_in("out")) == [partial.name]
    assert 20 <= length_of(partial) <= 60
    assert cli(*command).status == 0
    assert (list(files_in("out")), length_of(whole)) == ([name], COUNT)


def record(path, frames, is_live=True):
    with video_writer(Path(path), Fraction(25), (32, 32), is_live) as writer:
        for number in frames:
            writer.add(Image.new("L", (32, 32), number), number / 25)


def test_a_recording_plays_wherever_the_disk_fills_up():
    record("whole.mp4", range(COUNT))
    with av.open("whole.mp4") as container:
        assert container.streams.video[0].frames == COUNT  # which a fragmented MP4 does not state
    size = Path("whole.mp4").stat().st_size
    for run, room in enumerate(np.linspace(size // 2, size - 1, 30, dtype=int).tolist(), 1):
        with room_for(room), pytest.raises(OSError, match="could not be written"):
            record("door.mp4", range(COUNT))
        assert len(frames_of(f"door.partial-{run}.mp4")) >= 25
    assert not Path("door.mp4").exists()


def test_a_killed_recording_has_lost_a_second_at_most():
    def frames():
        yield from range(60)
        assert len(frames_of("door.partial-1.mp4")) >= 60 - 25

    record("door.mp4", frames())


def test_a_file_that_was_killed_before_its_header_does_not_stop_the_next_run(clip, cli, monkeypatch):
    left = {}
    at_frame(1, lambda: left.update(files_in("out")), monkeypatch)
    cli("detect", clip, "--out", "out")
    Path("out/clip.partial.mp4").write_bytes(left["clip.partial.mp4"])
    assert cli("detect", clip, "--out", "out").status == 0


def test_no_partial_file_replaces_an_input_or_someone_elses_file(clip, cli):
    record("a.partial.mp4", range(2), is_live=False)
    assert "a.partial.mp4 is an input" in cli("detect", "a.partial.mp4", "--out", "a.mp4").err
    Path("b.partial.csv").write_text("my,own\n")
    assert "exists already" in cli("detect", clip, "--format", "csv", "--out", "b.csv").err
    Path("gt.txt").write_text("1,1,399,182,121,229,1,-1,-1,-1\n")
    assert "exists already" in cli("detect", clip, "--format", "mot", "--out", "gt.txt").err


def test_a_run_does_not_publish_the_unfinished_file_of_another():
    other = video_writer(Path("a.mp4"), Fraction(25), (32, 32), is_live=False)

    def frames():
        yield 0
        other.__enter__()

    with pytest.raises(frcnn.FrcnnError, match="another command writes"):
        record("a.mp4", frames(), is_live=False)
    assert not Path("a.mp4").exists()
