"""Writing datasets, and what damaged or hostile files do."""

import json
import os
import struct
import zlib
from contextlib import suppress
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

import frcnn
from frcnn.data.images import read_image
from layouts import HEIGHT, WIDTH, contents, write_coco, write_files, write_image, write_voc, write_yolo
from tool_files import ONE_CAT

FORMATS = ["coco", "voc", "yolo", "csv", "labelstudio", "cvat", "labelme"]
awkward = st.sampled_from(
    ["no", "007", "=1+1", "'-x", "a,b;c", '"q"', "<b>&", "猫", "a: b #c", "../up", "null"]
)
names = awkward | st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=5)


@st.composite
def objects(draw):
    xs, ys = (
        sorted(draw(st.sets(st.integers(0, 4 * side - 8), min_size=2, max_size=2)))
        for side in (WIDTH, HEIGHT)
    )
    return draw(names), xs[0] / 4, ys[0] / 4, xs[1] / 4 + 2, ys[1] / 4 + 2


@pytest.mark.slow
@pytest.mark.parametrize("target", FORMATS)
@given(
    images=st.dictionaries(
        st.sampled_from(["a", "b c", "é.1", "-7", "x.jpg"]), st.lists(objects(), max_size=4), min_size=1
    ),
    split=st.sampled_from(["", "train", "val"]),
)
def test_a_round_trip_keeps_every_box_and_class(target, images, split, tmp_path_factory):
    root = tmp_path_factory.mktemp("trip")
    write_coco(root / "in" / split, images)
    frcnn.write_dataset(root / "in", root / "out", target)
    dataset = frcnn.read_dataset(root / "out")
    assert (dataset.format, dataset.splits) == (target, (split,) if split else ())
    assert all("differ only in letter case" in warning for warning in dataset.warnings)  # as `A` and `a` do
    assert contents(dataset, digits=3) == images
    assert all(sample.path.exists() for sample in dataset.samples)


def test_one_coco_file_holds_every_split_and_opens_in_pycocotools(cli, tmp_path):
    write_voc(tmp_path / "data/train", {"a": [("cat", 10, 20, 50, 60, "difficult"), ("cat", 5, 5, 5, 9)]})
    write_voc(tmp_path / "data/val", {"a": [("dog", 1, 2, 3, 4)]})
    done = cli("data", "convert", tmp_path / "data", "--to", "coco", "--out", tmp_path / "all.json")
    assert done.status == 0
    assert all(text in done.err for text in ("a.xml", "has no area"))
    coco = COCO(tmp_path / "all.json")
    rows = [
        (coco.imgs[a["image_id"]]["file_name"], coco.cats[a["category_id"]]["name"], a["bbox"], a["iscrowd"])
        for a in coco.anns.values()
    ]
    assert rows == [("train/a.jpg", "cat", [10, 20, 40, 40], 1), ("val/a.jpg", "dog", [1, 2, 2, 2], 0)]


@pytest.mark.parametrize(
    ("source", "target", "out"),
    [
        ("data", "coco", "data/labels.json"),
        ("data/labels.json", "coco", "link.json"),
        ("yolo", "yolo", "yolo"),
    ],
)
def test_the_input_is_never_overwritten(source, target, out, tmp_path):
    write_coco(tmp_path / "data", {"a": [("cat", 1, 2, 3, 4)]})
    (tmp_path / "link.json").symlink_to(tmp_path / "data/labels.json")
    frcnn.write_dataset(tmp_path / "data", tmp_path / "yolo", "yolo")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(frcnn.FrcnnError, match=r"will not be overwritten|would double the dataset"):
        frcnn.write_dataset(tmp_path / source, tmp_path / out, target)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize("target", [*FORMATS, "pictures"])
def test_a_name_never_leads_out_of_the_folder(target, tmp_path):
    write_image(tmp_path / "a/outside.jpg")
    (tmp_path / "a/b/data").mkdir(parents=True)
    rows = "image,class,x1,y1,x2,y2,split\n../../outside.jpg,../../cat,1,2,30,40,../../../../up\n"
    (tmp_path / "a/b/data/labels.csv").write_text(rows)
    before, out = set(tmp_path.rglob("*")), tmp_path / "a/b/out"
    if target == "pictures":
        frcnn.draw_dataset(tmp_path / "a/b/data", out)
    else:
        frcnn.write_dataset(tmp_path / "a/b/data", out, target)
    assert {path.is_relative_to(out) for path in set(tmp_path.rglob("*")) - before} == {True}


def test_what_a_format_cannot_hold_is_said(tmp_path, caplog):
    write_voc(tmp_path / "data", {"a": [("cat", 1, 2, 3, 4, "difficult")]})
    frcnn.write_dataset(tmp_path / "data", tmp_path / "csv", "csv")
    assert not caplog.text
    assert frcnn.read_dataset(tmp_path / "csv").all_objects()["difficult"].tolist() == [True]
    frcnn.write_dataset(tmp_path / "data", tmp_path / "yolo", "yolo")
    assert "1 crowds and difficult objects were written as ordinary ones" in caplog.text


def test_many_dropped_boxes_are_counted_and_only_a_few_are_named(tmp_path, caplog):
    outside = [("cat", WIDTH + shift, 2, WIDTH + 50, 4) for shift in range(1, 31)]
    write_voc(tmp_path / "data", {"a": [("cat", 1, 2, 3, 4), *outside]})
    frcnn.write_dataset(tmp_path / "data", tmp_path / "csv", "csv")
    assert len(caplog.messages) == 6
    assert caplog.messages[-1] == "boxes outside the image: 30 in all, which `frcnn data check` lists"


def test_a_name_is_never_a_formula(tmp_path):
    write_coco(tmp_path / "data", {"@a": [("=cmd()", 1, 2, 3, 4)]})
    frcnn.write_dataset(tmp_path / "data", tmp_path / "out.csv", "csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("'@a.jpg,100,80,'=cmd(),")


def test_images_with_one_stem_keep_their_own_labels(tmp_path):
    for folder, name in (("x", "cat"), ("y", "dog")):
        write_voc(tmp_path / "data" / folder, {"a": [(name, 1, 2, 3, 4)]})
    frcnn.write_dataset(tmp_path / "data", tmp_path / "out", "yolo")
    assert contents(frcnn.read_dataset(tmp_path / "out"), 3) == {
        "a": [("cat", 1, 2, 3, 4)],
        "a-2": [("dog", 1, 2, 3, 4)],
    }


@pytest.mark.parametrize("target", FORMATS)
def test_an_image_without_a_label_file_never_becomes_a_background_in_silence(target, tmp_path, caplog):
    write_voc(tmp_path / "in", {"a": [("cat", 1, 2, 3, 4)], "empty": []})
    write_image(tmp_path / "in/todo.jpg")
    frcnn.write_dataset(tmp_path / "in", tmp_path / "out", target)
    assert ("will pass for backgrounds" in caplog.text) == (target in ("coco", "cvat"))
    labelled = {s.path.stem: s.labelled for s in frcnn.read_dataset(tmp_path / "out").samples}
    is_listed = target not in ("labelstudio", "yolo")
    assert labelled == {"a": True, "empty": True} | ({"todo": False} if is_listed else {})


@pytest.mark.parametrize(
    ("target", "out"), [*((name, "out") for name in FORMATS), ("coco", "in/x.json"), ("csv", "in/x.csv")]
)
def test_a_file_name_that_is_not_utf8_comes_back(target, out, tmp_path):
    stem = os.fsdecode(b"caf\xe9")
    images = {stem: [("cat", 1, 2, 30, 40)], "caf": [("dog", 5, 6, 70, 80)]}
    write_yolo(tmp_path / "in/train", images)
    (tmp_path / "labels").mkdir()
    frcnn.write_dataset(tmp_path / "in", tmp_path / "labels" / out.removeprefix("in/"), target)
    (tmp_path / "labels" / out.removeprefix("in/")).rename(tmp_path / out)
    dataset = frcnn.read_dataset(tmp_path / out)
    assert (contents(dataset, 3), dataset.warnings) == (images, ())
    assert all(sample.path.exists() and sample.splits == {"train"} for sample in dataset.samples)


@pytest.mark.parametrize(
    ("splits", "train", "val"),
    [
        ([""], "images", "images"),
        (["train"], "images/train", "images/train"),
        (["val", "test"], "images/val", "images/val"),
        (["train", "val"], "images/train", "images/val"),
    ],
)
def test_a_written_data_yaml_has_train_and_val(splits, train, val, tmp_path, caplog):
    for split in splits:
        write_voc(tmp_path / "in" / split, {f"a{split}": [("cat", 1, 2, 3, 4)]})
    frcnn.write_dataset(tmp_path / "in", tmp_path / "out", "yolo")
    config = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    assert (config["train"], config["val"]) == (train, val)
    assert ("which Ultralytics demands" in caplog.text) == (train == val)
    samples = frcnn.read_dataset(tmp_path / "out").samples
    assert {s.path.stem: s.splits for s in samples} == {f"a{split}": {split} - {""} for split in splits}


@pytest.mark.parametrize("target", FORMATS)
def test_prelabels_keep_their_scores_where_there_is_room(target, tmp_path, caplog):
    write_files(tmp_path, {"a.jpg": None, "b.jpg": None})
    boxes, scores = np.array([[10, 20, 50, 60], [1, 2, 3, 4]]), np.array([0.875, 0.25])
    found = frcnn.Detections(
        boxes, scores, np.array([1, 0]), ("cat", "dog"), WIDTH, HEIGHT, tmp_path / "a.jpg"
    )
    frcnn.write_detections([found, replace(found[:0], image=tmp_path / "b.jpg")], tmp_path / "out", target)
    dataset = frcnn.read_dataset(tmp_path / "out")
    assert contents(dataset, 3) == {"a": [("dog", 10, 20, 50, 60), ("cat", 1, 2, 3, 4)], "b": []}
    if target == "yolo":
        assert "2 scores were left out" in caplog.text
    else:
        assert dataset.all_objects()["score"].tolist() == [0.875, 0.25]


def test_label_studio_gets_predictions_in_percent_and_their_configuration(tmp_path):
    write_image(image := tmp_path / "a b.jpg")
    found = frcnn.Detections(
        np.array([[10, 20, 50, 60]]), np.array([0.5]), np.array([0]), ("<cat>",), 100, 80, image
    )
    frcnn.write_detections([found], tmp_path / "out", "labelstudio")
    (task,) = json.loads((tmp_path / "out/tasks.json").read_text())
    assert task["data"] == {"image": "/data/local-files/?d=images/a%20b.jpg"}
    assert "annotations" not in task
    (result,) = task["predictions"][0]["result"]
    assert result["value"] == {
        "x": 10,
        "y": 25,
        "width": 40,
        "height": 50,
        "rotation": 0,
        "rectanglelabels": ["<cat>"],
    }
    control = ElementTree.parse(tmp_path / "out/label_config.xml").find("RectangleLabels")
    assert (control.get("name"), control.get("toName")) == (result["from_name"], result["to_name"])
    assert [label.get("value") for label in control] == ["<cat>"]


SAMPLES = {
    "a.xml": """<annotation><size><width>100</width><height>80</height></size><object><name>cat</name>
        <bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object></annotation>""",
    "annotations.xml": """<annotations><image name="a.jpg" width="100" height="80">
        <polygon label="a" points="1,2;30,4;5,60"/><ellipse label="c" cx="9" cy="9" rx="5" ry="4"/>
        <box label="b" xtl="1" ytl="2" xbr="30" ybr="40" rotation="10"/></image></annotations>""",
    "coco.json": """{"images":[{"id":1,"file_name":"a.jpg","width":100,"height":80}],
        "categories":[{"id":1,"name":"cat"}],
        "annotations":[{"image_id":1,"category_id":1,"bbox":[1,2,30,40],"area":9,"iscrowd":0}]}""",
    "a.json": """{"shapes":[{"label":"cat","shape_type":"circle","points":[[30,40],[42,56]]}],
        "imagePath":"a.jpg","imageWidth":100,"imageHeight":80}""",
    "tasks.json": """[{"data":{"image":"a.jpg"},"annotations":[{"result":[{
        "original_width":100,"original_height":80,
        "value":{"x":1,"y":2,"width":30,"height":40,"rotation":10,"rectanglelabels":["cat"]}}]}]}]""",
    "metadata.jsonl": '{"file_name":"a.jpg","objects":{"bbox":[[1,2,30,40]],"category":[0]}}',
    "labels.csv": "image,width,height,class,x1,y1,x2,y2\na.jpg,100,80,cat,1,2,30,40\na,100,80,b,5,6,70,80\n",
    "a.txt": "0 0.5 0.5 0.2 0.2\n0 0.1 0.1 0.5 0.1 0.3 0.6\n",
    "data.yaml": "train: .\nval: [a, b]\nnames:\n  0: cat\n",
}
JUNK = [
    *rb'- e999 e300 null NaN " [ {} [] , < / \u0000'.split(),
    b"",
    b"\0",
    b"\xff",
    b"\n",
    b"9" * 30,
    b"x" * 300,
]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_gives_our_error_or_a_result(name, tmp_path):
    if name == "data.yaml":
        write_files(tmp_path / "data", {"a.txt": SAMPLES["a.txt"]})
    damage(tmp_path, name, SAMPLES[name], 250)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", ONE_CAT)
def test_a_damaged_file_of_any_tool_gives_our_error_or_a_result(case, tmp_path):
    _, files = ONE_CAT[case]
    name = next(iter(files))
    damage(tmp_path, name, (write_files(tmp_path / "data", files) / name).read_bytes(), 30)


def damage(tmp_path, name, content, times):
    write_files(tmp_path / "data", {"a.jpg": None, name: content})
    rng, whole = np.random.default_rng(0), (tmp_path / "data" / name).read_bytes()
    assert frcnn.describe_dataset(tmp_path / "data").objects > 0
    for _ in range(times):
        start = rng.integers(len(whole))
        damaged = (
            whole[:start] + JUNK[rng.integers(len(JUNK))] + whole[start + rng.choice([0, 0, 1, 3, 9, 999]) :]
        )
        (tmp_path / "data" / name).write_bytes(damaged)
        try:
            with suppress(frcnn.FrcnnError):
                dataset = frcnn.read_dataset(tmp_path / "data")
                frcnn.check_dataset(dataset)
                frcnn.describe_dataset(dataset)
                frcnn.write_dataset(dataset, tmp_path / "out.json", "coco")
        except Exception as error:
            error.add_note(f"The file was {damaged!r}")
            raise


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "a.jpg">]><annotation>&e;</annotation>', "entities"),
        ("a.xml", "<annotation>" + "<a>" * 100_000, "nested more than 100"),
        ("x.json", '{"images": [], "categories": [], "info": ' + "[" * 1_000_000, "nested too deeply"),
        ("data.yaml", "names: " + "[" * 2_000, "nested too deeply"),
        ("data.yaml", "names: [cat]\n#" + " " * 10**7, "limit of 10 MB"),
    ],
    ids=["entity", "deep XML", "deep JSON", "deep YAML", "large YAML"],
)
def test_a_file_past_a_limit_is_refused(name, text, cause, tmp_path):
    write_image(tmp_path / "a.jpg")
    (tmp_path / name).write_text(text)
    with pytest.raises(frcnn.FrcnnError, match=f"{name}.*{cause}"):
        frcnn.read_dataset(tmp_path / name if name == "data.yaml" else tmp_path)


def test_yaml_runs_no_code(tmp_path):
    write_yolo(tmp_path, {"a": [("cat", 1, 2, 3, 4)]})
    (tmp_path / "data.yaml").write_text(
        f"names: [cat]\nx: !!python/object/apply:os.mkdir [{json.dumps(str(tmp_path / 'ran'))}]"
    )
    assert frcnn.read_dataset(tmp_path).classes == ("cat",)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [23_000, 100_000])
def test_an_image_past_the_limit_is_refused_from_its_header(side, tmp_path):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(frcnn.FrcnnError, match=r"vast\.png has more than the limit of 500,000,000 pixels"):
        read_image(tmp_path / "vast.png")
