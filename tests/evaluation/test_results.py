"""Other detectors' result files, and how their images and classes are named."""

import json
import os
from itertools import product

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn
from frcnn.evaluation.results import NameResolver
from frcnn.evaluation.submissions import read_results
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


BOXES = "0 0.3 0.5 0.4 0.5", "1 0.75 0.75 0.3 0.5"
POLYGONS = "0 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75", "1 0.6 0.5 0.9 0.5 0.9 1 0.6 1"  # whose last 1 is no id
ENDINGS = {"": 1, " 0.5": 0.5, " {id}": 1, " 0.5 {id}": 0.5}  # with the score that each gives


def results_in(path, truth, **options):
    dataset = frcnn.read_dataset(truth)
    return [
        (
            dataset.samples[row["image"]].path.stem,
            dataset.classes[row["label"]],
            *row["box"].round(3),
            row["score"],
        )
        for row in read_results(path, NameResolver(dataset, **options))
    ]


def test_ultralytics_rows_of_every_kind_in_one_folder(tmp_path, caplog):
    kinds = list(product((BOXES, POLYGONS), ENDINGS))
    write_yolo(tmp_path / "data", {f"i{n}": PETS["a"] for n in range(len(kinds))})
    for n, (rows, ending) in enumerate(kinds):
        text = "".join(f"{row}{ending.format(id=id)}\n" for id, row in enumerate(rows, 1))
        write_files(tmp_path, {f"found/i{n}.txt": text})
    assert results_in(tmp_path / "found", tmp_path / "data") == [
        (f"i{n}", *one, ENDINGS[ending]) for n, (_, ending) in enumerate(kinds) for one in PETS["a"]
    ]
    assert "8 of the 16 detections" in caplog.text


@pytest.mark.parametrize(("rows", "ending"), list(product((BOXES, POLYGONS), ENDINGS)))
def test_a_lone_track_is_told_from_a_score_and_a_coordinate(rows, ending, tmp_path):
    write_yolo(tmp_path / "data", PETS)
    write_files(tmp_path, {"found/a.txt": rows[0] + ending.format(id=1)})
    assert results_in(tmp_path / "found", tmp_path / "data") == [("a", *PETS["a"][0], ENDINGS[ending])]


@pytest.mark.parametrize(
    ("whole", "short"),
    [
        *((f"{POLYGONS[0]} 0.5", short) for short in ("0", "0 0.27", "0 0.27 3", "0 0.1 0.2 0.27")),
        ("cat 0.5 10 20 50 60\ncat 0.5 10 20 50 60", "dog 0.8 60 40 90"),
    ],
)
def test_a_short_row_costs_only_itself(whole, short, tmp_path, caplog):
    write_yolo(tmp_path / "data", PETS)
    write_files(tmp_path, {"found/a.txt": f"{short}\n{whole}"})
    assert set(results_in(tmp_path / "found", tmp_path / "data")) == {("a", *PETS["a"][0], 0.5)}
    assert "a.txt, line 1 lacks a class or a whole box" in caplog.text


@pytest.mark.parametrize(
    ("found", "expected"), [("0.1 0.25 0.5 0.25 0.1 0.75", 1), ("0.5 0.75 0.5 0.25 0.1 0.75", 0)]
)
def test_polygons_score_as_masks(found, expected, tmp_path):
    """The two halves of a box, which have the same envelope and share no pixel."""
    write_yolo(tmp_path / "data", {"a": PETS["a"][:1]})
    write_files(tmp_path, {"data/a.txt": "0 0.1 0.25 0.5 0.25 0.1 0.75", "found/a.txt": f"0 {found} 0.9 4"})
    assert ap(tmp_path / "data", tmp_path / "found") == 1
    assert ap(tmp_path / "data", tmp_path / "found", iou_type="segm") == expected


SUPERVISION = "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id"


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("t.csv", f"{SUPERVISION},class_name,filename\n10,20,50,60,5,0.5,,cat,a.jpg", ""),
        ("t.csv", f"{SUPERVISION},shot\n10,20,50,60,0,0.5,3,C:\\photos\\a.jpg", ""),
        ("t.csv", f"{SUPERVISION},frame_index\n10,20,50,60,0,0.5,3,0", "in the order of their names"),
        ("a.csv", ",xmin,ymin,xmax,ymax,confidence,class,name\n0,10,20,50,60,0.5,15,cat", ""),
        (
            "t.csv",
            "image,class,x1,y1,x2,y2,score\nA.JPG,cat,10,20,50,60,0.5\nTotal,,10,20,50,60,0.5",
            "line 3 lacks",
        ),
        (
            "t.json",
            [{"image": "a.jpg", "detections": [{"class": "cat ", "score": 0.5, "box": [10, 20, 50, 60]}]}],
            "leaves out 1",
        ),
        ("t.txt", "image;label;x;y;w;h;score\na;cat;0,1;0,25;0,4;0,5;0,5", ""),
        (
            "t.csv",
            "image,class,x1,y1,x2,y2,conf\nb,dog,1,2,,,0.9\na,cat,10,20,50,60,0.5",
            "line 2 lacks a class",
        ),
    ],
)
def test_a_table_of_detections(name, text, warning, tmp_path, caplog):
    write_yolo(tmp_path / "data", PETS)
    write_files(tmp_path, {name: text})
    assert results_in(tmp_path / name, tmp_path / "data") == [("a", *PETS["a"][0], 0.5)]
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", f"{SUPERVISION}\n10,20,50,60,0,0.5,", "does not say which image"),
        ("t.csv", "image,class,x1,y1,x2,y2,score\na,cat,10,20,50,60,high", "line 2: score is 'high'"),
        (
            "t.csv",
            "image;class;x1;y1;x2;y2\na;cat;10,5;20;1.050;60",
            "line 2: a number seems to mark its thousands",
        ),
        ("t.txt", "1,-1,11,21,40,40,0.5,-1,-1,-1", "gives no classes"),
        ("t.json", [{"image_id": "a", "category_id": 1, "score": 0.5}], "neither a bbox nor a segmentation"),
        ("a.txt", "0 0.27", "nor has any other row"),
    ],
)
def test_results_that_cannot_be_scored_are_refused_with_the_cause(name, text, cause, tmp_path):
    write_yolo(tmp_path / "data", PETS)
    write_files(tmp_path, {name: text})
    with pytest.raises(frcnn.FrcnnError, match=cause):
        ap(tmp_path / "data", tmp_path / name)


@pytest.mark.parametrize(
    ("named", "files"),
    [
        ("data", {}),
        ("data/yard/det/det.txt", {}),
        ("yard.txt", {"yard.txt": "2 7 11 21 40 40 0.5 -1 -1 -1\n9 7 11 21 40 40 0.5 -1 -1 -1"}),
        ("labels", {"labels/yard_2.txt": "0 0.3 0.5 0.4 0.5 0.5"}),
    ],
)
def test_the_results_of_a_video_find_its_frames(named, files, tmp_path):
    for video in ("road", "yard"):
        info = f"[Sequence]\nseqLength=3\nimWidth={WIDTH}\nimHeight={HEIGHT}"
        write_files(tmp_path / "data" / video, {"gt/gt.txt": "2,1,11,21,40,40,1,1,1", "seqinfo.ini": info})
    write_files(tmp_path, {"data/yard/det/det.txt": "2,-1,11,21,40,40,0.5", **files})
    dataset = frcnn.read_dataset(tmp_path / "data")
    (found,) = read_results(tmp_path / named, NameResolver(dataset))
    assert dataset.samples[found["image"]].id == "yard_000002"
    assert [*found["box"], found["score"]] == pytest.approx([10, 20, 50, 60, 0.5])


def write_clip(folder):
    write_yolo(folder, {"img1": [], "img2": PETS["a"][:1], "img3": []})


def test_the_only_video_of_ultralytics_results_needs_no_name_in_the_truth(tmp_path, caplog):
    write_clip(tmp_path / "data")
    write_files(tmp_path, {"labels/campus_2.txt": "0 0.3 0.5 0.4 0.5 0.5"})
    assert results_in(tmp_path / "labels", tmp_path / "data") == [("img2", *PETS["a"][0], 0.5)]
    assert "were taken for the frames of campus" in caplog.text


CAT_LINE = json.dumps(
    {"image": "img2.jpg", "detections": [{"class": "cat", "score": 0.5, "box": [10, 20, 50, 60]}]}
)


@pytest.mark.parametrize(
    "files",
    [
        {"t.csv": "filename,class,x1,y1,x2,y2,score\nblank.jpg,,,,,,\nimg2.jpg,cat,10,20,50,60,0.5"},
        {"t.jsonl": f'{{"image": "blank.jpg", "detections": []}}\n{CAT_LINE}'},
        {"t.jsonl": f'{{"image": "blank.tif", "frame": 0, "detections": []}}\n{CAT_LINE}'},
        {"blank.txt": "\n", "img2.txt": "0 0.3 0.5 0.4 0.5 0.5"},
    ],
)
def test_an_image_without_detections_need_not_be_in_the_truth(files, tmp_path):
    write_clip(tmp_path / "data")
    write_files(tmp_path / "found", files)
    assert results_in(tmp_path / "found", tmp_path / "data") == [("img2", *PETS["a"][0], 0.5)]


@pytest.mark.parametrize(
    ("name", "text", "ending"),
    [
        ("t.csv", "frame,class,x1,y1,x2,y2,score\n1,cat,10,20,50,60,0.5", "from 0, add 1 to each"),
        ("t.csv", "image,class,x1,y1,x2,y2,score\nimg2,kitten,10,20,50,60,0.5", "with --class-map"),
        ("img2.txt", "0 0.3 0.5 0.4 0.5", "with save_conf"),
        ("data.txt", "2,1,11,21,40,40,-1,-1,-1,-1", "AP means little"),
    ],
)
def test_a_warning_ends_in_the_remedy_that_fits(name, text, ending, tmp_path, caplog):
    write_clip(tmp_path / "data")
    write_files(tmp_path, {name: text})
    ap(tmp_path / "data", tmp_path / name, class_map={"object": "cat"})
    assert any(message.endswith(ending) for message in caplog.messages)


def test_coco_results_with_masks_and_no_boxes_score_as_in_pycocotools(tmp_path):
    """The false ring's box is of medium size, but its area is small."""
    write_coco(tmp_path, PETS)
    truth = json.loads((tmp_path / "labels.json").read_text())
    for number, entry in enumerate(truth["annotations"], 1):
        entry |= {"id": number, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]}
    masks = np.zeros((HEIGHT, WIDTH, 2), np.uint8, order="F")
    masks[20:60, 10:50, 0] = masks[:50, 50:, 1] = 1
    masks[1:49, 51:-1, 1] = 0
    cat = {key: truth["annotations"][0][key] for key in ("image_id", "category_id")}
    found = [
        cat | {"score": score, "segmentation": rle | {"counts": rle["counts"].decode()}}
        for score, rle in zip((0.5, 0.9), coco_masks.encode(masks), strict=True)
    ]
    write_files(tmp_path, {"labels.json": truth | {"info": {}}, "found.json": found})
    official = COCO(tmp_path / "labels.json")
    scorer = COCOeval(official, official.loadRes(found), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    summary = frcnn.evaluate(tmp_path / "labels.json", tmp_path / "found.json").summary
    assert [summary["AP"], summary["APm"]] == pytest.approx(scorer.stats[[0, 4]]) == [0.25, 0.5]


def test_a_score_may_come_first_though_some_boxes_overhang(tmp_path):
    write_yolo(tmp_path / "data", PETS)
    write_files(tmp_path, {"found/a.txt": "0 0.9 0.3 0.5 0.4 0.5\n" * 3 + "0 0.8 0.5 0.5 0.4 1.1"})
    assert results_in(tmp_path / "found", tmp_path / "data")[0] == ("a", *PETS["a"][0], 0.9)


def test_a_name_fits_however_its_accents_and_spaces_are_encoded(tmp_path):
    write_voc(tmp_path / "data", {"caf\xe9 1": PETS["a"][:1]})
    write_files(tmp_path, {"t.csv": "image,class,x1,y1,x2,y2,score\ncafe\u0301\xa01.jpg,cat,10,20,50,60,0.5"})
    assert ap(tmp_path / "data", tmp_path / "t.csv") == 1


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
