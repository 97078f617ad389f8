"""Other detectors' result files, and how their images and classes are named."""

import json
import os

import numpy as np
import pytest

import frcnn
from layouts import HEIGHT, WIDTH, write_coco, write_files, write_voc, write_yolo

# Ten images, which sort as 1, 10, 2 and so on, each with a box in a place of its own.
NUMBERED = {str(n): [("cat" if n % 2 else "dog", 8 * n, 10, 8 * n + 8, 40)] for n in range(1, 11)}
PETS = {"a": [("cat", 10, 20, 50, 60), ("dog", 60, 40, 90, 80)], "b": []}


def ap(truth, detections, **options):
    return frcnn.evaluate(truth, detections, **options).summary["AP"]


def predictions(first_class, file_names=False):
    return [
        {
            "image_id": int(stem),
            "category_id": first_class + (name == "dog"),
            "bbox": [x, 10, 8, 30],
            "score": 0.9,
        }
        | ({"file_name": f"{stem}.jpg"} if file_names else {})
        for stem, [(name, x, *_)] in NUMBERED.items()
    ]


def perfect(images, folder, classes):
    return [
        frcnn.Detections(
            np.array([box for _, *box in objects]),
            np.ones(len(objects)),
            np.array([classes.index(name) for name, *_ in objects], int),
            classes,
            WIDTH,
            HEIGHT,
            folder / f"{stem}.jpg",
        )
        for stem, objects in images.items()
    ]


@pytest.mark.parametrize("first_class", [0, 1])
def test_ultralytics_json_against_its_own_dataset(first_class, tmp_path, caplog):
    write_yolo(tmp_path / "data", NUMBERED)
    write_files(tmp_path, {"found.json": predictions(first_class)})
    assert (ap(tmp_path / "data", tmp_path / "found.json"), caplog.text) == (1, "")


def test_ultralytics_json_against_our_coco_conversion(tmp_path, caplog):
    write_yolo(tmp_path / "data", NUMBERED)
    frcnn.write_dataset(tmp_path / "data", tmp_path / "truth.json", "coco")
    write_files(tmp_path, {"found.json": predictions(1), "old.json": predictions(0)})
    assert (ap(tmp_path / "truth.json", tmp_path / "found.json"), caplog.text) == (1, "")
    ap(tmp_path / "truth.json", tmp_path / "old.json")
    assert "if it counts from 0" in caplog.text


def test_a_numbering_of_classes_that_could_be_either_is_said(tmp_path, caplog):
    write_yolo(tmp_path / "data", NUMBERED)
    write_files(tmp_path, {"found.json": predictions(1)[:1]})
    ap(tmp_path / "data", tmp_path / "found.json")
    assert "from 0 or from 1" in caplog.text


@pytest.mark.parametrize(
    ("first_id", "file_names", "is_right", "warning"),
    [
        (1, False, False, "taken for ids"),
        (1, True, True, ""),
        (0, False, True, "taken for stems"),
        (100, False, True, ""),
    ],
)
def test_stems_and_ids_never_disagree_in_silence(first_id, file_names, is_right, warning, tmp_path, caplog):
    write_coco(tmp_path, NUMBERED)
    truth = json.loads((tmp_path / "labels.json").read_text())
    id_of = {stem: number for number, stem in enumerate(sorted(NUMBERED), first_id)}
    truth["images"] = [image | {"id": id_of[image["id"]]} for image in truth["images"]]
    truth["annotations"] = [entry | {"image_id": id_of[entry["image_id"]]} for entry in truth["annotations"]]
    write_files(tmp_path, {"labels.json": truth, "found.json": predictions(0, file_names)})
    assert (ap(tmp_path / "labels.json", tmp_path / "found.json") == 1) == is_right
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("0 0.3 0.5 0.4 0.5 0.9\n1 0.75 0.75 0.3 0.5 0.8", ""),
        ("0 0.3 0.5 0.4 0.5 0.9 7\n1 0.75 0.75 0.3 0.5 0.8 8", ""),
        ("0 0.1 0.25 0.5 0.3 0.2 0.75 0.9\n1 0.6 0.5 0.9 0.5 0.9 1 0.6 1 0.8", ""),
        ("cat 0.9 10 20 50 60\r\ndog .8 60 40 90 80\r\n", ""),
        ("0 10 20 50 60 0.9\n1 60 40 90 80 0.8", ""),
        ("cat 0.9 10 20 40 40\ndog 0.8 60 40 30 40", "corner and size"),
        ("0 0.9 0.3 0.5 0.4 0.5\n1 0.8 0.75 0.75 0.3 0.5", "centre and size"),
        ("0 0.3 0.5 0.4 0.5\n1 0.75 0.75 0.3 0.5", "have no scores"),
    ],
)
def test_a_text_file_of_detections_for_each_image(text, warning, tmp_path, caplog):
    write_yolo(tmp_path / "data", PETS)
    write_files(tmp_path, {"found/labels/a.txt": text})
    assert ap(tmp_path / "data", tmp_path / "found") == 1
    assert warning in caplog.text if warning else not caplog.text


def test_class_indices_against_a_dataset_without_them_are_a_guess(tmp_path, caplog):
    write_voc(tmp_path / "data", PETS)
    write_files(tmp_path, {"found/a.txt": "1 0.3 0.5 0.4 0.5 0.9\n0 0.75 0.75 0.3 0.5 0.8"})
    assert ap(tmp_path / "data", tmp_path / "found", class_map={"1": "cat", "0": "dog"}) == 1
    assert not caplog.text
    assert ap(tmp_path / "data", tmp_path / "found") == 0
    assert "0 is cat, 1 is dog" in caplog.text


@pytest.mark.parametrize("target", ["voc-results", "openimages-results", "coco-results"])
def test_awkward_names_come_back_from_a_submission(target, tmp_path):
    classes = ("a/b", "a_b", "a%2Fb", "A_B", "=sum", "-1")
    objects = [(name, 10 * n, 10, 10 * n + 9, 40) for n, name in enumerate(classes)]
    images = {"-7": objects, os.fsdecode(b"caf\xe9"): objects[:1]}
    write_coco(tmp_path / "data", images)
    found = perfect(images, tmp_path / "data", classes)
    frcnn.write_detections(found, tmp_path / "out", target, benchmark=tmp_path / "data")
    assert ap(tmp_path / "data", tmp_path / "out") == 1
    names = [path.name.casefold() for path in (tmp_path / "out").iterdir()]
    assert len(set(names)) == len(names)


def test_json_lines_name_a_file_that_is_not_utf8(tmp_path):
    images = {os.fsdecode(b"caf\xe9"): PETS["a"]}
    write_voc(tmp_path / "data", images)
    (found,) = perfect(images, tmp_path / "data", ("cat", "dog"))
    write_files(tmp_path, {"found.jsonl": found.to_dict()})
    assert ap(tmp_path / "data", tmp_path / "found.jsonl") == 1


def test_images_that_a_submission_could_not_tell_apart_are_refused(tmp_path):
    found = [each for day in "xy" for each in perfect({"a": PETS["a"]}, tmp_path / day, ("cat", "dog"))]
    with pytest.raises(frcnn.FrcnnError, match=r"would call both .*x.a\.jpg and .*y.a\.jpg 'a'"):
        frcnn.write_detections(found, tmp_path / "out", "voc-results")


@pytest.mark.parametrize(("second", "expected"), [("cat", {"cat": 1, "lion": 1}), ("lion", {"lion": 0.5})])
def test_a_class_map_spares_a_class_that_differs_only_in_case(second, expected, tmp_path):
    write_voc(tmp_path, {"a": [("lion", 10, 20, 50, 60), (second, 60, 40, 90, 80)]})
    found = perfect({"a": [("Cat", 10, 20, 50, 60), ("cat", 60, 40, 90, 80)]}, tmp_path, ("cat", "Cat"))
    scores = frcnn.evaluate(tmp_path, found, class_map={"Cat": "lion"}, protocol="voc2010")
    assert {name: figures["mAP"] for name, figures in scores.per_class.items()} == expected
