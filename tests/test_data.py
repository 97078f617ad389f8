import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import frcnn
from frcnn.data.cleaning import clean
from frcnn.data.images import read_image
from layouts import write_coco, write_image, write_voc, write_yolo

IMAGES = {
    "a": [("cat", 10, 20, 50, 60), ("café cup", 0, 0, 100, 80)],
    "b.v2": [("cat", 5, 5, 9, 9)],
    "none": [],
}
every_layout = pytest.mark.parametrize("write", [write_voc, write_coco, write_yolo])


def objects_in(dataset, sample):
    rows = zip(sample.objects["label"], sample.objects["box"].round(6).tolist(), strict=True)
    return [(dataset.classes[label], *box) for label, box in rows]


def contents(dataset):
    return {sample.path.stem: objects_in(dataset, sample) for sample in dataset.samples}


@every_layout
def test_a_layout_is_recognised_and_read(write, tmp_path):
    write(tmp_path, IMAGES)
    dataset = clean(frcnn.read_dataset(tmp_path))
    assert contents(dataset) == IMAGES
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


def test_boxes_are_clipped_or_dropped_with_a_warning(tmp_path):
    write_coco(tmp_path, {"a": [("cat", -20, 10, 50, 200), ("cat", 7, 7, 7, 30)]})
    dataset = clean(frcnn.read_dataset(tmp_path))
    assert contents(dataset) == {"a": [("cat", 0, 10, 50, 80)]}
    assert [("a.jpg" in warning) for warning in dataset.warnings] == [True, True]


def test_a_folder_without_labels_or_with_two_kinds_is_refused(tmp_path):
    write_image(tmp_path / "a.jpg")
    with pytest.raises(frcnn.FrcnnError, match="no labels in a known layout"):
        frcnn.read_dataset(tmp_path)
    write_voc(tmp_path, IMAGES)
    write_coco(tmp_path, IMAGES)
    with pytest.raises(frcnn.FrcnnError, match=r"more than one format: VOC .* and COCO"):
        frcnn.read_dataset(tmp_path)
    assert contents(frcnn.read_dataset(tmp_path / "labels.json")) == IMAGES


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
    (sample,) = clean(frcnn.read_dataset(tmp_path)).samples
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


def test_the_reference_exports(shared, subtests):
    expected = json.loads((shared / "inputs/expected.json").read_text())
    for name, case in expected["datasets"].items():
        if case["format"] in ("voc", "coco", "yolo"):
            with subtests.test(name):
                check_export(shared / "inputs/datasets" / name, case, expected["box_tolerance_px"])


def check_export(root, case, tolerance):
    if case["outcome"] == "refuse":
        with pytest.raises(frcnn.FrcnnError) as refusal:
            frcnn.read_dataset(root)
        assert all(text in str(refusal.value) for text in case["refusal"]["mentions"])
        return
    dataset = clean(frcnn.read_dataset(root))
    samples = {sample.path.relative_to(root).as_posix(): sample for sample in dataset.samples}
    assert set(dataset.classes) == set(case["classes"])
    assert samples.keys() == case["boxes"].keys()
    for name, sample in samples.items():
        for found, row in zip(sorted(objects_in(dataset, sample)), sorted(case["boxes"][name]), strict=True):
            assert found == pytest.approx(row, abs=tolerance)
        ignored = sample.objects["crowd"] | sample.objects["difficult"]
        assert ignored.sum() == len(case.get("ignore", {}).get(name, []))
    for split, names in case.get("splits", {}).items():
        assert {name for name, sample in samples.items() if split in sample.splits} == set(names)
    assert case["outcome"] != "clean" or not dataset.warnings
    for warning in case.get("warnings", []):
        assert any(all(text in given for text in warning["mentions"]) for given in dataset.warnings)
