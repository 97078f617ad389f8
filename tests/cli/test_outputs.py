"""No command replaces an input, or a file that is not ours."""

import ntpath
import os
import shutil
import threading
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from PIL import Image

import frcnn
from clips import write_colour_bars
from frcnn.inference.sinks.drawings import drawing_paths
from frcnn.utils import files
from layouts import write_coco, write_image, write_voc
from shapes import SMALL_FROZEN_MODEL, as_options

STORED = Path(__file__).parents[1] / "stored"
CAT = [("cat", 10, 10, 50, 50)]
TRAINING = " ".join(option.replace(" ", "") for option in as_options(SMALL_FROZEN_MODEL))
# Each command, with the endings that its output may have. An empty one is a folder.
WRITING = {
    "detect photos --model model.onnx --out": ["", ".png"],
    "detect photos/a.png --model model.onnx --out": ["", ".png", ".jpg"],
    "detect clip.mp4 --model model.onnx --out": ["", ".mp4"],
    "detect clip.mp4 --model model.onnx --format csv --out": ["", ".csv"],
    "detect clip.mp4 --model model.onnx --format mot --out": ["", ".txt"],
    "detect clip.mp4 --model model.onnx --line 9,0,9,48 --events": [".csv"],
    "detect photos --model model.onnx --threshold 0 --max-detections 1 --crops": [""],
    "detect photos --model model.onnx --format coco --out": ["", ".json"],
    "detect photos --model model.onnx --format yolo --out": [""],
    "detect photos --model model.onnx --format voc-results --out": [""],
    "data stats data --out": ["", ".png"],
    "data show data --out": [""],
    "data review data --split test --model model.onnx --class-map names.json --out": [""],
    "data convert data --apply decisions.csv --to csv --out": [".csv"],
    "data convert data more --to coco --out": ["", ".json"],
    "data convert data --split train --to csv --out": ["", ".csv"],
    "data convert data --to cvat --out": [".xml"],
    "data convert data --to voc --out": [""],
    "evaluate data --detections found.jsonl --report": [".html"],
    "recall data found.jsonl --plot": [".png"],
    "steps photos/a.png --model model.safetensors --out": [".png", ".jpg"],
    "import peer.safetensors --out": [".safetensors"],
    "export --model model.safetensors --out": [".onnx"],
    f"train data --epochs=1 {TRAINING} --out": [""],
    f"tables data --preset=dinov2-small --only=V --epochs=1 --test-images=1 {TRAINING} --out": [""],
}
# Where a command might put a file of its own, the user has one already.
USERS_FILES = (
    "settings.json metrics.jsonl curves.png predictions/1-a.jpg statistics.png 1-a.jpg a.png clip.mp4 "
    "tables.md annotations.json data.yaml index.html notes.html notes.csv notes.xml notes.onnx"
)


def write_project(root):
    for name in ("photos/a.png", "photos/day2/a.png", "photos/day2/b.jpg"):
        write_image(root / name)
    for split in ("train", "val", "test"):
        write_voc(root / "data" / split, {f"{split[:2]}{number}": CAT for number in range(2)})
    write_image(root / "data/train/x.png")
    write_coco(root / "more/val", {"m": CAT})
    write_colour_bars(root / "clip.mp4", 1)
    found = '[{"class": "cat", "score": 1, "box": [9, 9, 50, 50]}]'
    line = '{"image": "data/test/te%d.jpg", "detections": ' + found + "}\n"
    (root / "found.jsonl").write_text(line % 0 + line % 1)
    (root / "names.json").write_text('{"nut": "cat"}')
    decision = "train/tr0.jpg,box on nothing,cat,10,10,50,50,accept"
    (root / "decisions.csv").write_text(f"image,kind,class,x1,y1,x2,y2,decision\n{decision}\n")
    shutil.copy(STORED / "fc42612/model.onnx", root)
    for name in ("model.safetensors", "peer.safetensors"):
        shutil.copy(STORED / "format-2.safetensors", root / name)
    for name in USERS_FILES.split():
        (path := root / "mine" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text("{}")
    (root / "link").symlink_to("data/train")
    os.link(root / "photos/a.png", root / "hard.png")


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_project(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("command", WRITING, ids=lambda command: command[:45])
def test_no_output_path_changes_a_file_that_was_there(command, project, cli):
    before, rng = contents(project), np.random.default_rng(0)
    folders = [
        "photos",
        "photos/day2",
        "data",
        "data/train",
        "more/val",
        "link",
        ".",
        "..",
        "mine",
        "hard.png",
    ]
    taken = [str(path.relative_to(project)) for path in before] + ["link/x.png", "photos/../hard.png"]
    # The model that is exported anew is ours, and an input only of the commands that run it.
    taken.remove("model.onnx")
    for suffix in WRITING[command]:
        places = [name for name in taken if name.endswith(suffix)] if suffix else folders
        count = 3 if command.startswith(("train", "tables")) else 10
        for out in {*rng.permutation(places)[:count].tolist(), *({"mine"} & set(places))}:
            done = cli(*command.split(), out)
            assert done.status == 0 or done.err.count("error: ") == 1
            assert {path: path.read_bytes() for path in before} == before, out
            for path in contents(project.parent).keys() - before.keys():
                path.unlink()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("detect photos --model model.onnx --out photos/day2", "day2/a.png is an input"),
        ("data stats data --out data/train/x.png", "x.png is an input"),
        ("recall data found.jsonl --plot link/x.png", "x.png is an input"),
        ("data convert data more --to coco --out more/val/labels.json", "labels.json is an input"),
        ("train data --out mine", "settings.json exists already"),
        ("data show data --out data/train", "holds the dataset's images"),
        ("data convert data --to voc --out data/copy", "would double the dataset"),
        ("detect photos --model model.onnx --out two.jpg", "can hold one picture, but there are 3"),
        ("detect clip.mp4 --model model.onnx --out clip.jpg", "is drawn as .mp4"),
        pytest.param(f"data stats data --out {'x' * 252}.png", "too long for a file", id="long name"),
    ],
)
def test_a_refusal_names_the_file_and_writes_nothing(command, message, project, cli):
    before, done = contents(project), cli(*command.split())
    assert (done.status, done.out, contents(project)) == (1, "", before)
    assert message in done.err


@pytest.mark.parametrize("command", WRITING, ids=lambda command: command[:45])
def test_a_place_that_cannot_be_written_is_found_before_any_work(command, project, cli, monkeypatch):
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("an image was opened"))
    done = cli(*command.split(), f"clip.mp4/inside/out{WRITING[command][0]}")
    assert (done.status, done.out) == (1, "")
    assert "clip.mp4 is a file, where a folder is needed" in done.err


@pytest.mark.parametrize("command", WRITING, ids=lambda command: command[:45])
def test_a_way_through_a_folder_that_is_not_there_yet_hides_no_file(command, project, cli):
    before, done = contents(project), cli(*command.split(), f"new/../photos{WRITING[command][0]}")
    assert (done.status, contents(project), (project / "new").exists()) == (1, before, False)
    assert "leads through a folder that does not exist" in done.err


def test_what_a_folder_holds_besides_its_photos_is_left_out_aloud(project, cli, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (project / "photos/linked").symlink_to(tmp_path / "elsewhere")
    command = ["detect", "photos", "--model", "model.onnx", "--json"]
    first = cli(*command, "--out", "photos/linked")
    shutil.copy("clip.mp4", "photos")
    (project / "photos/c.NEF").write_bytes(b"a camera's raw photo")
    for options in (["--out", "photos/linked"], []):
        again = cli(*command, *options)
        assert again.out == first.out
        assert all(fact in again.err for fact in ("3 file(s) that frcnn drew", "1 video(s)", "c.NEF"))
    assert cli("detect", "photos/linked", *command[2:]).out.count("\n") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "detect photos --model model.onnx --out photos/drawn",
        "detect photos/a.png --model model.onnx --out drawn.jpg",
        "detect clip.mp4 --model model.onnx --out drawn.mp4",
        "data stats data --out data/train/plots.png",
        "data stats data --out plots.svg",
        "data stats data --out plots.pdf",
        "data show data --out data/pictures",
        "data review data --split test --model model.onnx --class-map names.json --out review",
        "data convert data --to coco --out labels.json",
        "data convert data --to csv --out labels.csv",
        "data convert data --to cvat --out labels.xml",
        "evaluate data --detections found.jsonl --report report.html",
        "steps photos/a.png --model model.safetensors",
    ],
)
def test_a_command_may_replace_what_it_wrote_before_and_adds_nothing_to_the_dataset(command, project, cli):
    before, first = set(contents(project)), cli(*command.split())
    written, second = set(contents(project)), cli(*command.split())
    assert (first.status, second.status, second.out) == (0, 0, first.out)
    assert before < written == set(contents(project))
    assert len(frcnn.read_dataset("data")) == 7


def test_corrections_to_a_converted_file_survive_the_next_conversion(project, cli):
    command, labels = ["data", "convert", "data", "--to", "csv", "--out", "labels.csv"], Path("labels.csv")
    cli(*command)
    converted = labels.read_text()
    for number, name in enumerate(("lynx", "puma"), 1):
        labels.write_text(converted.replace("cat", name))
        assert f"kept as labels.csv.~{number}~" in cli(*command).err
    assert labels.read_text() == converted
    assert Path("labels.csv.~1~").read_text() == converted.replace("cat", "lynx")


def test_one_photo_is_drawn_to_the_file_that_is_named(project, cli):
    assert cli("detect", "photos/a.png", "--model", "model.onnx", "--out", "x.jpg").status == 0
    assert (Image.open("x.jpg").format, Image.open("x.jpg").size) == ("JPEG", (100, 80))


def test_a_users_photos_in_the_output_folder_are_not_passed_over(project, cli):
    (project / "photos/day2/a.png").unlink()
    assert "day2/b.jpg: " in cli("detect", "photos", "--model", "model.onnx", "--out", "photos/day2").out


def test_two_inputs_may_not_share_a_picture(project, cli):
    for name in ("c.bmp", "c.bmp.jpg"):
        write_image(project / "pair" / name)
    assert "would both be written" in cli("detect", "pair", "--model", "model.onnx", "--out", "drawn").err


def test_concurrent_writers_of_one_file_each_have_a_draft(tmp_path):
    both_writing, results = threading.Barrier(2, timeout=30), []

    def write(text):
        with files.replacing(tmp_path / "out.txt") as draft:
            draft.write_text(text)
            both_writing.wait()
            results.append(draft.read_text())
            both_writing.wait()

    threads = [threading.Thread(target=write, args=[text]) for text in "ab"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sorted(results) == ["a", "b"]
    assert [path.name for path in tmp_path.iterdir()] == ["out.txt"]


def test_paths_on_two_windows_drives(monkeypatch):
    class OnWindows(PureWindowsPath):
        def resolve(self):
            return self

        absolute = resolve

    photos = [OnWindows("C:/shots/a.jpg"), OnWindows("D:/shots/a.jpg")]
    assert list(drawing_paths(photos, Path("out")).values()) == [
        Path("out/C/shots/a.jpg"),
        Path("out/D/shots/a.jpg"),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", ntpath.relpath)
        found = files.relative_path(photos[1], OnWindows("C:/data"))
    assert found == photos[1]
