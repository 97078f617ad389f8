"""Each writing command is stopped at random moments, and is then run again."""

import builtins
import io
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import tifffile
from PIL import Image
from safetensors.numpy import load, save

import frcnn.cli
from clips import GREEN, RED, colour_detector, picture_of, write_clip
from frcnn.cli.options import ModelOptions
from frcnn.data.image_files import save_image
from frcnn.utils.files import DRAFT_PREFIX, was_cut_short
from frcnn.weights.sources import UNFINISHED_MARK
from full_disk import room_for
from shapes import SMALL_MODEL, as_options, write_shapes

STORED = Path(__file__).parents[1] / "stored/fc42612"
OUTPUT = re.compile(rf"(^|/)(out(/|$)|{DRAFT_PREFIX})")
FAULTS = ("SIGINT", "SIGTERM", "SIGKILL", "full disk")
ROUNDS = int(os.environ.get("FRCNN_INTERRUPTION_ROUNDS", "1"))
LEARNING = ["--preset=resnet18-fpn", "--epochs=1", "--precision=float32", *as_options(SMALL_MODEL)]


class Command(NamedTuple):
    words: str
    results: str = "**/*"
    """Its files that come out the same in every run."""
    is_one_result: bool = False
    """Whether some of those files would pass for all of them."""
    options: tuple[str, ...] = ()


COMMANDS = [
    Command("detect photos --out out/drawn --crops out/crops"),
    Command("detect stack.tif --out out/drawn.tif"),
    Command("detect clip.mp4 --out out/drawn.mp4"),
    Command("detect clip.mp4 --format csv --out out/table.csv"),
    Command("detect clip.mp4 --format mot --out out"),
    Command("detect clip.mp4 --zone 0,0,192,0,0,128 --events out/events.csv"),
    Command("detect photos --format voc-results --out out", is_one_result=True),
    Command("detect photos --format yolo --out out", is_one_result=True),
    Command("data convert data --to yolo --out out/copy", is_one_result=True),
    Command("data convert data --to coco --out out/labels.json"),
    Command("data show data --count 3 --out out"),
    Command("data stats data --out out/plots.png"),
    Command("data review data --model model.onnx --class-map names.json --out out"),
    Command("evaluate data --detections found.jsonl --report out/report.html"),
    Command("recall data found.jsonl --plot out/recall.png"),
    Command("steps photos/0.png --model model.safetensors --out out/steps.jpg"),
    Command("import model.safetensors --out out/model.safetensors"),
    Command("export --model model.safetensors --out out/model.onnx"),
    Command("train data --out out --resume", "model.safetensors", options=tuple(LEARNING)),
    Command("tables data --only base --out out", "**/*.md", options=tuple(LEARNING)),
]


class Fault(NamedTuple):
    kind: str
    moment: int
    room: int
    """The size in bytes that a file can still reach."""


class Outcome(NamedTuple):
    status: int
    moments: int
    said: str


def strike(fault):
    if fault.kind in ("SIGINT", "SIGTERM") or (fault.kind == "SIGKILL" and fault.room % 2):
        signal.raise_signal(signal.Signals[fault.kind])
        return
    room = fault.room
    if fault.kind == "SIGKILL":  # between two pages of a write, where the limit's own signal kills as surely
        room -= room % resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


def spare_the_slow_computations():
    """What they give is still written by the command's own code."""
    from frcnn.weights.importing import convert as importing
    from frcnn.weights.model_file import load_model
    from frcnn.weights.onnx import export as onnx_export

    ModelOptions.load = lambda _: colour_detector()
    onnx_export.write_onnx = lambda _, path, fixed: path.write_bytes(Path("model.onnx").read_bytes())
    importing.import_checkpoint = lambda path, *_: (load_model(path, {}), "pixels")


def in_child(arguments, fault, pipe):
    """A moment is any line that is printed, or any operation on a file of the output."""
    moments = 0

    def count_moment():
        nonlocal moments
        moments += 1
        if fault and moments == fault.moment:
            strike(fault)

    def audit(event, details):
        if event in ("open", "os.mkdir", "os.rename", "os.remove") and OUTPUT.search(str(details[0])):
            count_moment()

    spare_the_slow_computations()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.dont_write_bytecode = True  # which the limit would cut short
    sys.stdout = sys.stderr = io.StringIO()
    sys.argv = ["frcnn", *arguments]
    sys.addaudithook(audit)
    builtins.print = lambda *_, **__: count_moment()
    try:
        frcnn.cli.main()
    except SystemExit as stop:
        pipe.send((moments, sys.stderr.getvalue()))
        os._exit(stop.code)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        pipe.send((moments, sys.stderr.getvalue()))
        os._exit(1)


@pytest.fixture(scope="module")
def run_command():
    """Each run is forked from a process that has imported everything."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            *("pytest", "av", "tifffile", "scipy.ndimage", "matplotlib.figure", "onnxruntime"),
            *("frcnn.cli", "frcnn.paper.tables.page", "frcnn.labelling.ranking", "frcnn.weights.onnx.int8"),
            *(
                "frcnn.weights.onnx.export",
                "frcnn.weights.importing.convert",
                "pydantic.type_adapter",
                "jinja2",
            ),
        ]
    )

    def run(command, fault=None):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(
            target=in_child, args=([*command.words.split(), *command.options], fault, sender)
        )
        child.start()
        sender.close()
        report = 0, ""
        with receiver, suppress(EOFError):  # a child that is killed says nothing
            report = receiver.recv()
        child.join()
        return Outcome(child.exitcode, *report)

    return run


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(Path("data"), train=2, val=2, test=2)
    frames = [picture_of((RED, 20 + 4 * number, 30), (GREEN, 90, 90)) for number in range(8)]
    write_clip("clip.mp4", frames)
    tifffile.imwrite("stack.tif", frames[:3], photometric="rgb")
    Path("photos").mkdir()
    for number in range(3):
        Image.fromarray(frames[number]).save(f"photos/{number}.{'jpg' if number else 'png'}")
    found = '[{"class": "disc", "score": 1, "box": [9, 9, 50, 50]}]'
    lines = (f'{{"image": "{photo}", "detections": {found}}}\n' for photo in Path("data/test").glob("*.png"))
    Path("found.jsonl").write_text("".join(lines))
    Path("names.json").write_text('{"nut": "disc"}')
    shutil.copy(STORED / "model.onnx", "model.onnx")
    shutil.copy(STORED / "unshared.safetensors", "model.safetensors")


def content_of(path):
    """Without a page's time, and without a model's header, where a resumed run spells 1 as 1.0."""
    content = re.sub(rb"<dt>Written</dt>.*", b"", path.read_bytes())
    return save(load(content)) if path.suffix == ".safetensors" else content


def apparent_results(command):
    """The files that nothing marks as unfinished."""
    if Path("out", UNFINISHED_MARK).exists() or was_cut_short(Path("out")):
        return {}
    files = (path for path in Path("out").glob(command.results) if path.is_file())
    return {
        path: content_of(path)
        for path in files
        if ".partial" not in path.suffixes and DRAFT_PREFIX not in str(path)
    }


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.words)
def test_no_part_passes_for_the_whole_and_the_same_command_finishes(command, run_command):
    unhindered = run_command(command)
    whole = apparent_results(command)
    assert unhindered.status == 0 and whole, unhindered.said
    sizes = [len(content) for content in whole.values() if content]
    rng = random.Random(command.words)
    for kind in FAULTS * ROUNDS:
        shutil.rmtree("out")
        if rng.random() < 0.5:
            Path("out").mkdir()
        # Every moment of a command that writes little is near its end, so a disk fills up early more often.
        moment = rng.randint(1, unhindered.moments)
        fault = Fault(
            kind, rng.randint(1, moment) if kind == "full disk" else moment, rng.randrange(rng.choice(sizes))
        )
        done = run_command(command, fault)
        left = apparent_results(command)
        assert "Traceback" not in done.said, (fault, done.said)
        assert [path for path in left if left[path] != whole.get(path)] == [], fault
        if done.status == 0 or (command.is_one_result and left):
            assert left.keys() == whole.keys(), fault
        if kind != "SIGKILL":
            assert list(Path().rglob(f"{DRAFT_PREFIX}*")) == [], fault
        if kind in ("SIGINT", "SIGTERM"):
            assert done.status in (130, 143), (fault, done.said)
        if left != whole:
            again = run_command(command)
            assert again.status == 0, (fault, again.said)
            assert apparent_results(command) == whole, fault
            assert list(Path().rglob("*.partial.*")) == [], fault


@pytest.mark.parametrize("writing", ["data convert data --to voc", "detect data/test --format voc-results"])
def test_a_folder_that_was_killed_as_its_files_moved_in_is_not_read(writing, run_command, cli):
    command = Command(f"{writing} --out out")
    Path("out").mkdir()
    moments = run_command(command).moments
    for moment in range(moments, 0, -1):
        shutil.rmtree("out")
        Path("out").mkdir()
        run_command(command, Fault("SIGKILL", moment, room=1))
        if len(list(Path("out").glob("[!.]*"))) == 1:
            break
    assert "may be incomplete" in cli("data", "check", "out").err
    assert "may be incomplete" in cli("evaluate", "data", "--detections", "out").err


def test_a_jpeg_is_not_cut_short_in_silence():
    with room_for(300), pytest.raises(OSError, match=r"a\.jpg could not be written"):
        save_image(Image.new("RGB", (8, 8)), Path("a.jpg"))
    assert not Path("a.jpg").exists()


def test_the_model_of_an_unfinished_run_says_so(caplog):
    frcnn.load("model.safetensors")
    assert "unfinished" not in caplog.text
    Path(UNFINISHED_MARK).parent.mkdir()
    Path(UNFINISHED_MARK).touch()
    frcnn.load(".")
    assert "only its best model so far" in caplog.text
