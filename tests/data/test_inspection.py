"""`frcnn data check`, `stats` and `show`."""

import json

import numpy as np
import pytest
from PIL import Image

import frcnn
from frcnn.report.palette import class_colour
from layouts import write_coco, write_files, write_voc

CAT = ("cat", 10, 10, 50, 50)


def make_distinct(root):
    for shade, path in enumerate(sorted(root.rglob("*.jpg"))):
        Image.new("RGB", (100, 80), (20 * shade, 0, 0)).save(path)


def test_check_names_each_problem_with_its_file(cli, tmp_path):
    train = {
        "over": [("cat", 60, 10, 130, 50)],
        "flat": [("cat", 5, 5, 5, 30)],
        "twice": [CAT, CAT],
        "tiny": [("Cat", 5, 5, 6, 6)],
        **dict.fromkeys(("gone", "broken", "leak", "copy"), (CAT,)),
    }
    write_voc(tmp_path / "train", train)
    write_voc(tmp_path / "val", {"seen": [CAT], "other": [CAT]})
    make_distinct(tmp_path)
    (tmp_path / "train/gone.jpg").unlink()
    (tmp_path / "train/broken.jpg").write_text("no image")
    (tmp_path / "val/seen.jpg").write_bytes((tmp_path / "train/leak.jpg").read_bytes())
    (tmp_path / "train/copy.jpg").write_bytes((tmp_path / "train/over.jpg").read_bytes())
    expected = [
        ("image", "broken.jpg"),
        ("image", "gone.jpg"),
        ("no_area", "flat.xml"),
        ("outside", "over.xml"),
        ("repeated_box", "twice.xml"),
        ("repeated_image", "copy.jpg"),
        ("leak", "seen.jpg"),
        ("absent_class", "no objects of the class Cat in its validation images"),
        ("labels", "'Cat' and 'cat'"),
        ("small", "tiny.jpg"),
    ]
    problems = json.loads(cli("data", "check", tmp_path, "--json").out)["problems"]
    assert len(problems) == len(expected)
    for fault, text in expected:
        assert any(p["fault"] == fault and text in p["message"] for p in problems), fault
    done = cli("data", "check", tmp_path, "--strict")
    assert done.status == 1
    assert all(p["message"] in done.out and p["remedy"] in done.out for p in problems)


def test_a_sound_dataset_has_no_problems(cli, tmp_path):
    write_voc(tmp_path, {"a": [CAT], "b": []})
    make_distinct(tmp_path)
    done = cli("data", "check", tmp_path, "--strict")
    assert (done.status, done.out, done.err) == (0, "2 images in the voc format. Problems: none.\n", "")


@pytest.mark.parametrize(("count", "faults"), [(0, []), (1, ["unlabelled"])])
def test_check_counts_the_images_without_a_label_file(count, faults, cli, tmp_path):
    write_voc(tmp_path, {"a": [CAT], "empty": []})
    write_files(tmp_path, {f"todo{number}.jpg": None for number in range(count)})
    make_distinct(tmp_path)
    report = json.loads(cli("data", "check", tmp_path, "--json").out)
    assert (report["unlabelled_images"], [p["fault"] for p in report["problems"]]) == (count, faults)
    text = cli("data", "check", tmp_path).out
    assert ("todo0.jpg, have not been labelled" in text) == bool(count)


def test_a_dataset_without_objects_is_not_fine(tmp_path):
    write_voc(tmp_path, {"a": []})
    assert [problem.fault.name for problem in frcnn.check_dataset(tmp_path)] == ["NO_OBJECTS"]


def test_stats_by_hand(cli, tmp_path):
    small, money = ("cat", 0, 0, 10, 8), ("$x^$", 50, 40, 100, 80)
    write_voc(
        tmp_path / "data/train",
        {"a": [small, small, money], "b": [(*CAT, "difficult")], "c": [money], "d": []},
    )
    done = cli("data", "stats", tmp_path / "data", "--json", "--out", tmp_path / "plots.png")
    figures = json.loads(done.out)
    assert (figures["images"], figures["empty_images"], figures["objects"], figures["ignored"]) == (
        4,
        2,
        4,
        1,
    )
    assert (figures["objects_per_image"], figures["classes_per_image"]) == (1, 3 / 4)
    assert figures["classes"] == {"$x^$": {"images": 2, "objects": 2}, "cat": {"images": 1, "objects": 2}}
    assert figures["sizes"] == {"small": 0.5, "medium": 0.5, "large": 0}
    assert np.argwhere(figures["centres"]).tolist() == [[0, 0], [12, 12]]
    # The paper enlarges these images 7.5 times. The cats then lie inside a 128-pixel anchor, and the other
    # boxes around a 256-pixel one.
    assert figures["anchors"]["paper"]["mean_iou"] == pytest.approx(
        (75 * 60 / 128**2 + 256**2 / (375 * 300)) / 2
    )
    assert Image.open(tmp_path / "plots.png").width > 1000
    assert "50.0%" in cli("data", "stats", tmp_path / "data").out


def test_stats_need_no_images(tmp_path):
    write_coco(tmp_path, {"a": [CAT]})
    (tmp_path / "a.jpg").unlink()
    figures = frcnn.describe_dataset(tmp_path)
    assert (figures.objects, figures.sizes) == (1, {})


def test_show_draws_each_box_where_it_is(cli, tmp_path):
    write_voc(tmp_path / "data", {"a": [CAT]})
    (path,) = cli("data", "show", tmp_path / "data", "--out", tmp_path / "out").out.split()
    picture = Image.open(path)
    scale = picture.width / 100
    assert picture.getpixel((30 * scale, 50 * scale - 1)) == pytest.approx(class_colour(0), abs=60)
    assert picture.getpixel((30 * scale, 30 * scale)) == pytest.approx((128, 128, 128), abs=3)


def test_a_flood_of_copies_is_named_in_one_short_line(tmp_path):
    write_voc(tmp_path, {f"frame{number}": [("cat", 10, 10, 50, 50)] for number in range(40)})
    (message,) = (
        problem.message for problem in frcnn.check_dataset(tmp_path) if "same image" in problem.message
    )
    assert message.count(".jpg") == 5
    assert message.endswith("and 35 more files are the same image; all were kept")
