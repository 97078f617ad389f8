"""Attributes and the order of the classes come through every conversion that has room for them."""

import json
from xml.etree import ElementTree

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import frcnn
from layouts import write_files

HOLDING = ["coco", "voc", "csv", "labelstudio", "cvat", "labelme"]
CORNERS = "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>50</xmax><ymax>60</ymax></bndbox>"
words = st.sampled_from(["red", "007", "a,b;c", '"q"', "<b>&", "猫", "=1+1", "two words", "1e5"])
attributes = st.fixed_dictionaries(
    {},
    optional={
        "truncated": st.just(True),
        "occluded": st.sampled_from([True, "partly"]),
        "pose": st.sampled_from(["Left", "Rear"]),
        "description": words,
        "Parked": st.booleans(),
        "age in years": st.integers(-5, 2**40) | st.floats(-9, 9),
        "色": words,
    },
)
objects = st.tuples(st.integers(0, 1), st.sampled_from(["", "iscrowd", "difficult"]), attributes)


def write_coco(root, classes, entries):
    annotations = [
        {"image_id": 1, "category_id": label, "bbox": [10, 20, 40, 40], "attributes": others, mark: 1}
        for label, mark, others in entries
    ]
    for entry in annotations:
        if entry.get("iscrowd"):
            entry["attributes"] = entry["attributes"] | {"is_crowd": True}
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes)],
        "annotations": annotations,
    }
    return write_files(root, {"a.jpg": None, "labels.json": content})


def as_coco(source, out):
    """The classes and the objects, as `write_coco` takes them."""
    frcnn.write_dataset(source, out, "coco")
    content = json.loads(out.read_text())
    ids = [category["id"] for category in content["categories"]]
    entries = []
    for entry in content["annotations"]:
        mark = next((name for name in ("difficult", "iscrowd") if entry.get(name)), "")
        others = {name: value for name, value in entry.get("attributes", {}).items() if name != "is_crowd"}
        entries.append((ids.index(entry["category_id"]), mark, others))
    return [category["name"] for category in content["categories"]], entries


@pytest.mark.parametrize("first", HOLDING)
@settings(max_examples=12)
@given(
    second=st.sampled_from(HOLDING),
    classes=st.lists(words, min_size=2, max_size=4, unique=True),
    entries=st.lists(objects, min_size=1, max_size=4),
)
def test_two_conversions_keep_the_attributes_and_the_classes(
    first, second, classes, entries, tmp_path_factory
):
    root = tmp_path_factory.mktemp("trip")
    frcnn.write_dataset(write_coco(root / "in", classes, entries), root / "first", first)
    frcnn.write_dataset(root / "first", root / "second", second)
    assert frcnn.read_dataset(root / "second").warnings == ()
    assert as_coco(root / "second", root / "last.json") == (classes, entries)


def test_a_single_table_keeps_the_order_and_may_be_written_again(tmp_path):
    source = write_coco(tmp_path / "in", ["dog", "cat"], [(1, "", {"truncated": True}), (0, "", {})])
    for _ in range(2):
        frcnn.write_dataset(source, tmp_path / "labels.csv", "csv")
    assert frcnn.read_dataset(tmp_path / "labels.csv").classes == ("dog", "cat")


def test_a_column_of_attributes_that_is_no_json_is_kept_as_text(tmp_path):
    rows = "image,class,x1,y1,x2,y2,attributes\na.jpg,cat,10,20,50,60,old and grey"
    write_files(tmp_path / "in", {"a.jpg": None, "x.csv": rows})
    assert as_coco(tmp_path / "in", tmp_path / "out.json")[1] == [(0, "", {"attributes": "old and grey"})]


def test_each_tool_finds_the_flags_in_its_own_place(tmp_path, caplog):
    flags = "<pose>Left</pose><truncated>1</truncated><occluded>1</occluded>"
    voc = f"<annotation><object><name>cat</name>{flags}{CORNERS}</object></annotation>"
    write_files(tmp_path / "in", {"a.jpg": None, "a.xml": voc, "classes.txt": "dog\ncat\n"})
    for target in ("voc", "cvat", "labelme", "labelstudio", "yolo"):
        frcnn.write_dataset(tmp_path / "in", tmp_path / target, target)

    element = ElementTree.parse(tmp_path / "voc/Annotations/a.xml").find("object")
    assert [element.findtext(tag) for tag in ("pose", "truncated", "occluded")] == ["Left", "1", "1"]
    cvat = ElementTree.parse(tmp_path / "cvat/annotations.xml")
    assert cvat.find("image/box").get("occluded") == "1"
    declared = cvat.iterfind("meta/task/labels/label/attributes/attribute")
    assert {(e.findtext("name"), e.findtext("input_type")) for e in declared} == {
        ("pose", "text"),
        ("truncated", "checkbox"),
    }
    (shape,) = json.loads((tmp_path / "labelme/images/a.json").read_text())["shapes"]
    assert shape["flags"] == {"occluded": True, "truncated": True}
    labels = ElementTree.parse(tmp_path / "labelstudio/label_config.xml").iter("Label")
    assert [(label.get("value"), label.get("category")) for label in labels] == [("dog", "0"), ("cat", "1")]
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"] == {0: "dog", 1: "cat"}
    assert "yolo cannot hold everything: 1 objects' attributes" in caplog.text


BOX = {"x": 10, "y": 25, "width": 40, "height": 50}
REGION = {
    "shape_attributes": {"name": "rect"} | BOX,
    "region_attributes": {"class": "cat", "truncated": "yes"},
}
RESULTS = [
    {"id": "r", "from_name": "label", "value": BOX | {"rectanglelabels": ["cat"]}},
    {"id": "r", "from_name": "truncated", "value": BOX | {"choices": ["yes"]}},
]
TRUNCATED = {
    "kitti": {"a.txt": "cat 0.3 3 0 10 20 50 60 0 0 0 0 0 0 0"},
    "visdrone": {"annotations/a.txt": "10,20,40,40,1,4,1,0"},
    "openimages": {
        "x.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax,IsOccluded,IsTruncated,IsGroupOf\n"
        "a,/m/1,0.1,0.5,0.2,0.6,0,1,0"
    },
    "csv": {
        "x.csv": "image,class,x1,y1,x2,y2,truncated,occluded,pose\na.jpg,cat,10,20,50,60,1,0,Unspecified"
    },
    "via": {"via.json": {"a": {"filename": "a.jpg", "regions": [REGION]}}},
    "labelstudio": {"x.json": [{"data": {"image": "a.jpg"}, "annotations": [{"result": RESULTS}]}]},
}


@pytest.mark.parametrize("format", TRUNCATED)
def test_other_tools_flags_are_read(format, tmp_path):
    write_files(tmp_path / "in", {"a.jpg": None} | TRUNCATED[format])
    ((_, _, found),) = as_coco(tmp_path / "in", tmp_path / "out.json")[1]
    assert found == {"truncated": True}


@pytest.mark.parametrize(
    ("listed", "classes"),
    [("__ignore__\n_background_\nemu\ndog", ("emu", "dog", "cat")), ("car\nbus", ("cat", "dog"))],
)
def test_a_list_orders_the_classes_unless_it_is_another_datasets(listed, classes, tmp_path):
    shapes = [
        {"label": name, "points": [[1, 2], [30, 40]], "shape_type": "rectangle"} for name in ("cat", "dog")
    ]
    write_files(tmp_path, {"labels.txt": listed, "images/a.jpg": None, "images/a.json": {"shapes": shapes}})
    dataset = frcnn.read_dataset(tmp_path)
    assert (dataset.classes, list(dataset[0].names)) == (classes, ["cat", "dog"])
