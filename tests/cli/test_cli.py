import json
import re
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from layouts import write_voc
from shapes import CLASSES, HOLDING_OUT, SMALL_FROZEN_MODEL, as_options


@pytest.mark.slow
def test_help_and_scoring_files_do_not_import_torch(tmp_path):
    write_voc(tmp_path / "data", {"a": [("cat", 0, 0, 10, 10)]})
    (tmp_path / "cat.txt").write_text("a 0.9 1 1 10 10\n")
    for arguments in (["--help"], ["data", "check", "data"], ["evaluate", "data", "--detections", "cat.txt"]):
        command = [sys.executable, "-X", "importtime", "-m", "frcnn", *arguments]
        imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert "frcnn.api" in imports
        assert "torch" not in imports


def test_train_takes_settings_and_prints_only_the_model_path(cli, few_shapes, tmp_path):
    settings = as_options(SMALL_FROZEN_MODEL | HOLDING_OUT)
    done = cli(
        "train", few_shapes / "train", "--out", tmp_path, "--epochs", 1, *settings, "--set", "head.passes=3"
    )
    assert (done.status, done.out) == (0, f"{tmp_path / 'model.safetensors'}\n")
    assert all(text in done.err for text in ("held out", "Data check: ", "val loss", "AP50"))
    assert json.loads((tmp_path / "settings.json").read_text())["model"]["head"]["passes"] == 3


def test_detect_json_scores_as_the_model_itself_does(cli, shapes, run, tmp_path):
    lines = cli("detect", shapes / "test", "--model", run, "--threshold", 0.001, "--json").out
    first = json.loads(lines.splitlines()[0])
    assert list(first) == ["image", "width", "height", "detections"]
    assert list(first["detections"][0]) == ["class", "score", "box"]
    (tmp_path / "found.jsonl").write_text(lines)
    from_file = cli("evaluate", shapes, "--detections", tmp_path / "found.jsonl", "--json")
    assert json.loads(from_file.out) == json.loads(cli("evaluate", shapes, "--model", run, "--json").out)


def test_evaluate_prints_a_row_for_each_class(cli, shapes, run):
    rows = cli("evaluate", shapes, "--model", run, "--protocol", "voc2007").out.splitlines()
    assert {*CLASSES, "all"} <= {row.split()[0] for row in rows if row.strip()}


def test_detect_draws_every_readable_image_and_names_the_others(cli, shapes, run, tmp_path):
    for name in ("a/[red]x.png", "b/[red]x.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        shutil.copy(shapes / "test/test0.png", tmp_path / "in" / name)
    (tmp_path / "in/a/broken.jpg").write_text("no image")
    done = cli("detect", tmp_path / "in", "--model", run, "--out", tmp_path / "out")
    assert done.status == 1
    assert "broken.jpg is not an image" in done.err
    assert done.out.count("[red]x.png: ") == 2
    size = Image.open(shapes / "test/test0.png").size
    assert [Image.open(path).size for path in (tmp_path / "out").glob("*/*")] == [size, size]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("detect nowhere.jpg --model {run}", "nowhere.jpg does not exist"),
        ("detect {data}/test --model Built-in_fast", "are builtin and builtin-fast"),
        ("detect {data}/test --model {run} --out {data}/test", "will not be overwritten"),
        ("detect {data}/test --model {run} --classes disc,dog", "no class 'dog'"),
        ("detect {data}/test --model {run} --threshold 50", "between 0 and 1"),
        ("detect {data}/test --model {run} --device gpu", "'gpu' cannot be used"),
        ("detect {data}/test --model {run} --precision int4", "no precision 'int4'"),
        ("evaluate {data} --model {run} --protocol voc", "choose from coco"),
        ("evaluate {data} --model {run} --split dev", "no split called 'dev'"),
        ("evaluate {data} --model {run} --iou 50", "above 0 and at most 1"),
        ("evaluate {data} --model {run} --report {out}", "must end in .html"),
        ("detect {data}/test --model {run} --format coco", "needs --out"),
        ("detect {data}/test --model {run} --format coco-results --out {out}", "--benchmark"),
        ("data convert {data} --to pascal --out {out}", "choose from coco"),
        ("data stats {data} --format yolo", "no labels in the yolo format"),
        ("train {data} --out {out} --preset retinanet", "choose from dinov2-small"),
        ("train {data} --out {out} --epochs 1 --minutes 1", "not both"),
        ("train {data} --out {out} --minutes 0", "more than 0"),
        ("train {data} --out {out} --set fast", "KEY=VALUE"),
        ("train {data} --out {out} --epochs 1 --set backbone.weights=gone.safetensors", "gone.safetensors"),
    ],
)
def test_a_mistake_gets_one_message(command, message, cli, few_shapes, run, tmp_path):
    done = cli(*(word.format(data=few_shapes, run=run, out=tmp_path / "out") for word in command.split()))
    assert (done.status, done.out) == (1, "")
    assert done.err.count("error: ") == 1
    assert message in done.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [[], ["train"], ["data", "check"]])
def test_every_command_takes_the_short_option_for_help(command, cli):
    done = cli(*command, "-h")
    assert (done.status, done.out) == (0, cli(*command, "--help").out)


def test_starting_a_command_loads_none_of_scipys_slow_parts():
    program = (
        "import sys, frcnn.cli; print({'scipy.sparse', 'scipy.fft', 'scipy.ndimage'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("command", [[], ["serve"], ["detect"], ["data", "convert"]])
def test_help_shows_no_python_types(command, cli):
    assert not re.search(r"<(bool|list|str|int|float|path)", cli(*command, "--help").out)
