import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import frcnn
from frcnn.data.cleaning import clean
from frcnn.data.images import read_image
from layouts import contents, write_coco, write_image, write_voc, write_yolo

IMAGES = {
    "a": [("cat", 10, 20, 50, 60), ("café cup", 0, 0, 100, 80)],
    "b.v2": [("cat", 5, 5, 9, 9)],
    "none": [],
}
every_layout = pytest.mark.parametrize("write", [write_voc, write_coco, write_yolo])


@every_layout
def test_a_layout_is_recognised_and_read(write, tmp_path):
    write(tmp_path, IMAGES)
    dataset, problems = clean(frcnn.read_dataset(tmp_path))
    assert contents(dataset) == IMAGES
    assert not problems
    assert not dataset.warnings


@every_layout
def test_folders_name_the_splits_and_classes_match_by_name(write, tmp_path):
    val = {"a": [("dog", 1, 2, 30, 40)]}
    write(tmp_path / "Train", IMAGES)
    write(tmp_path / "valid", val)
    dataset = frcnn.read_dataset(tmp_path)
    assert contents(dataset.split("train")) == IMAGES
    assert contents(dataset.split("val")) == contents(dataset.split("valid")) == val
    with pytest.raises(frcnn.FrcnnError, match="its splits are train, val"):
        dataset.split("test")


def test_datasets_of_different_layouts_join(tmp_path):
    more = {"c": [("ant", 1, 2, 3, 4), ("cat", 1, 2, 3, 4)]}
    write_voc(tmp_path / "one", IMAGES)
    write_yolo(tmp_path / "two", more)
    assert contents(frcnn.read_dataset(tmp_path / "one", tmp_path / "two")) == IMAGES | more


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0 0.3 0.5 0.4 0.5\r\n\r\n",
        "0\t0.3\t0.5\t0.4\t0.5",
        "0,0.3,0.5,0.4,0.5",
        "0;0,3;0,5;0,4;0,5",
        "0.0 3e-1 .5 .4 .5 0.97",
        "# a polygon\n0 0.1 0.25 0.5 0.3 0.2 0.75",
    ],
)
def test_a_yolo_row_as_people_write_it(text, tmp_path):
    write_yolo(tmp_path, {"a": [("cat", 0, 0, 1, 1)]})
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert contents(frcnn.read_dataset(tmp_path)) == {"a": [("cat", 10, 20, 50, 60)]}


@pytest.mark.parametrize(("write", "name"), [(write_voc, "a.xml"), (write_yolo, "a.txt")])
def test_a_damaged_label_file_costs_only_its_image(write, name, tmp_path):
    write(tmp_path, IMAGES)
    (tmp_path / name).write_text("<annotation><obj")
    dataset = frcnn.read_dataset(tmp_path)
    assert set(contents(dataset)) == {"b.v2", "none"}
    assert name in dataset.warnings[0]


@pytest.mark.parametrize(
    "change", [{"bbox": [1, "n/a", 3, 4]}, {"bbox": []}, {"image_id": None}, {"category_id": 9}]
)
def test_a_faulty_coco_annotation_costs_only_itself(change, tmp_path):
    write_coco(tmp_path, IMAGES)
    coco = json.loads((tmp_path / "labels.json").read_text())
    coco["annotations"][2] |= change
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    dataset = frcnn.read_dataset(tmp_path)
    assert contents(dataset) == IMAGES | {"b.v2": []}
    assert ["labels.json: annotations[2]" in warning for warning in dataset.warnings] == [True]


def test_a_split_whose_file_is_empty_is_not_passed_over(tmp_path):
    for split in ("train", "val"):
        write_coco(tmp_path / split, IMAGES)
    (tmp_path / "train/labels.json").write_text("")
    with pytest.raises(frcnn.FrcnnError, match=r"train.labels\.json is not a COCO"):
        frcnn.read_dataset(tmp_path)


def test_boxes_are_clipped_or_dropped_with_a_warning(tmp_path):
    write_coco(tmp_path, {"a": [("cat", -20, 10, 50, 200), ("cat", 7, 7, 7, 30)]})
    dataset, problems = clean(frcnn.read_dataset(tmp_path))
    assert contents(dataset) == {"a": [("cat", 0, 10, 50, 80)]}
    assert ["a.jpg" in problem.message for problem in problems] == [True, True]


def test_a_folder_without_labels_or_with_two_kinds_is_refused(tmp_path):
    write_image(tmp_path / "a.jpg")
    with pytest.raises(frcnn.FrcnnError, match="no labels in a known layout"):
        frcnn.read_dataset(tmp_path)
    write_voc(tmp_path, IMAGES)
    write_coco(tmp_path, IMAGES)
    with pytest.raises(frcnn.FrcnnError, match=r"more than one format: voc .* and coco .*--format"):
        frcnn.read_dataset(tmp_path)
    assert contents(frcnn.read_dataset(tmp_path / "labels.json")) == IMAGES
    assert frcnn.read_dataset(tmp_path, format="voc").format == "voc"


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_sideways_turn_with_the_pixels(orientation, tmp_path):
    write_voc(tmp_path, {"a": [("cat", 8, 16, 24, 48)]})
    xml = (tmp_path / "a.xml").read_text()
    size = "<size><width>100</width><height>80</height></size>"
    (tmp_path / "a.xml").write_text(xml.replace("<object>", f"{size}<object>"))
    image, exif = Image.new("RGB", (100, 80)), Image.Exif()
    image.paste("white", (8, 16, 24, 48))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.jpg", exif=exif)
    (sample,) = clean(frcnn.read_dataset(tmp_path))[0].samples
    white = read_image(sample.path).convert("L").point(lambda value: 255 * (value > 128)).getbbox()
    assert sample.objects["box"].tolist() == [list(white)]


def test_the_reference_images(shared):
    expected, folder = json.loads((shared / "inputs/expected.json").read_text()), shared / "inputs/images"
    for name, case in expected["images"].items():
        if "refusal" in case:
            with pytest.raises(frcnn.FrcnnError, match=name):
                read_image(folder / name)
            continue
        image = read_image(folder / name)
        assert (image.mode, image.size) == ("RGB", (case["width"], case["height"])), name
        if case["looks_like"]:
            reference = np.asarray(Image.open(folder / case["looks_like"]).convert("RGB"), float)
            assert abs(np.asarray(image) - reference).mean() <= expected["pixel_tolerance"], name


@pytest.mark.slow
def test_the_reference_exports(shared, subtests, cli, tmp_path):
    expected = json.loads((shared / "inputs/expected.json").read_text())
    for name, case in expected["datasets"].items():
        with subtests.test(name):
            check_case(shared / "inputs/datasets" / name, case, cli, tmp_path / f"{name}.json")


@pytest.mark.slow
def test_the_cases_from_the_field(shared, subtests, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FRCNN_HOME", str(tmp_path / "home"))
    for name, case in json.loads((shared / "inputs/field/expected.json").read_text()).items():
        with subtests.test(name):
            check_case(shared / "inputs/field" / name, case, cli, tmp_path / f"{name}.json")


def check_case(folder, case, cli, out):
    source = folder / case.get("source", "")
    done = cli("data", "convert", source, "--to", "coco", "--out", out)
    for message in [case["refusal"]] if "refusal" in case else case.get("warnings", []):
        assert any(all(text in line for text in message["mentions"]) for line in done.err.splitlines())
    assert done.status == (case["outcome"] == "refuse"), done.err
    assert case["outcome"] != "clean" or "warning" not in done.err
    if done.status:
        return
    assert json.loads(cli("data", "check", source, "--json").out)["format"] == case["format"]
    if "boxes" in case:
        check_export(json.loads(out.read_text()), case)
    if "counts" in case:
        assert json.loads(cli("data", "stats", source, "--json").out).items() >= case["counts"].items()
    for truth in (source, out) if "detections" in case else ():
        scored = cli("evaluate", truth, "--detections", folder / case["detections"], "--json")
        assert json.loads(scored.out)["summary"].items() >= case["scores"].items()


def check_export(coco, case):
    names = {category["id"]: category["name"] for category in coco["categories"]}
    assert set(names.values()) == set(case["classes"])
    # Some cases name their images from the folder above their source.
    boxes = {name.removeprefix(f"{case.get('source')}/"): rows for name, rows in case["boxes"].items()}
    assert {image["file_name"] for image in coco["images"]} == boxes.keys()
    for image in coco["images"]:
        objects = [entry for entry in coco["annotations"] if entry["image_id"] == image["id"]]
        crowds = [entry for entry in objects if entry["iscrowd"]]
        for entries, rows in ((objects, boxes), (crowds, case.get("ignore", {}))):
            found = [
                (names[e["category_id"]], x, y, x + w, y + h) for e in entries for x, y, w, h in [e["bbox"]]
            ]
            wanted = sorted(rows.get(image["file_name"], []))
            assert sorted(found) == [pytest.approx(tuple(row), abs=0.05) for row in wanted]
    for split, files in case.get("splits", {}).items():
        members = {image["file_name"] for image in coco["images"] if split in image["split"].split()}
        assert members == set(files)
