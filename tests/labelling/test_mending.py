"""`frcnn data convert --apply`."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import frcnn
from blobs import decoded, encoded
from frcnn.data.dataset import Sample
from frcnn.data.objects import make_objects
from frcnn.labelling.mending import _with_box
from layouts import contents, write_coco, write_voc

HEADER = "image,kind,score,class,x1,y1,x2,y2,new_class,new_x1,new_y1,new_x2,new_y2,decision\n"
CAT, DOG = ("cat", 10, 10, 30, 30), ("dog", 50, 20, 90, 60)
LABELS = {"a": [CAT, DOG], "b": [CAT, DOG, CAT], "c": [CAT]}
DECISIONS = (
    "a.jpg,wrong class,0.9,cat,10.0,10.0,30.0,30.0,dog,,,,,accept\n"
    "a.jpg,loose box,0.8,dog,50.0,20.0,90.0,60.0,,55.5,20.0,95.5,60.0,accept\n"
    "b.jpg,duplicate,0.7,cat,10.0,10.0,30.0,30.0,,,,,,accept\n"
    "b.jpg,box on nothing,0.6,dog,50.0,20.0,90.0,60.0,,,,,,accept\n"
    "c.jpg,missing label,0.5,dog,40.0,40.0,60.5,70.0,,,,,,accept\n"
    "c.jpg,box on nothing,0.4,cat,10.0,10.0,30.0,30.0,,,,,,reject\n"
    "c.jpg,missing label,0.3,dog,0.0,50.0,20.0,70.0,,,,,,\n"
)
MENDED = {
    "a": [("dog", 10, 10, 30, 30), ("dog", 55.5, 20, 95.5, 60)],
    "b": [CAT],
    "c": [CAT, ("dog", 40, 40, 60.5, 70)],
}


@pytest.fixture
def apply(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    write_coco(tmp_path / "data", LABELS)

    def convert(text, data="data", out="mended", *options):
        (tmp_path / "decisions.csv").write_text(text, "utf-8", newline="")
        return cli(
            "data", "convert", data, "--to", "coco", "--out", out, "--apply", "decisions.csv", *options
        )

    return convert


def test_a_rotated_box_moves_with_its_envelope(tmp_path):
    diamond = [[5, 0], [10, 5], [5, 10], [0, 5]]
    sample = Sample(0, tmp_path, tmp_path, make_objects([[0, 0, 10, 10]], [0], corners=[diamond]))
    moved = _with_box(sample, 0, np.array([20.0, 0, 40, 20]))
    assert moved.objects["corners"].tolist() == [[[30, 0], [40, 10], [30, 20], [20, 10]]]


def as_a_spreadsheet_saves_it(text):
    rows = [[*row[::-1], "note"] for row in csv.reader(io.StringIO(text))]
    lines = [";".join(cell.replace(".0", "").replace(".5", ",5") for cell in row) for row in rows]
    body = "\r\n".join([lines[0].upper(), ";;;", *lines[1:]]).replace("accept", "Yes").replace("reject", "NO")
    return f"\ufeffSuspects of Monday\r\n{body.replace('loose box', 'Loose Box')}"


@pytest.mark.parametrize("saved", [str, as_a_spreadsheet_saves_it])
def test_each_kind_is_mended_in_the_copy_alone(saved, apply):
    done = apply(saved(HEADER + DECISIONS))
    assert done.status == 0 and "Applied 5 of 5" in done.err
    assert contents(frcnn.read_dataset("mended")) == MENDED
    assert contents(frcnn.read_dataset("data")) == LABELS


def test_a_label_that_was_to_be_removed_is_kept_if_it_is_corrected(apply):
    rows = (
        "a.jpg,box on nothing,0.9,cat,10,10,30,30,dog,,,,,accept\n"
        "c.jpg,box on nothing,0.9,cat,10,10,30,30,,40,40,60,60,accept\n"
    )
    assert apply(HEADER + rows).status == 0
    corrected = {"a": [("dog", 10, 10, 30, 30), DOG], "c": [("cat", 40, 40, 60, 60)]}
    assert contents(frcnn.read_dataset("mended")) == LABELS | corrected


def test_files_that_agree_count_once_and_a_disputed_suspect_is_left_alone(apply, tmp_path):
    (tmp_path / "same.csv").write_text(as_a_spreadsheet_saves_it(HEADER + DECISIONS), "utf-8")
    (tmp_path / "other.csv").write_text(HEADER + "c.jpg,missing label,0.5,dog,40,40,60.5,70,,,,,,reject\n")
    done = apply(HEADER + DECISIONS, "data", "mended", "--apply", "same.csv", "--apply", "other.csv")
    assert (done.status, done.err.count("disagree"), done.err.count("skipped")) == (0, 1, 1)
    assert "Applied 4 of 5" in done.err
    assert contents(frcnn.read_dataset("mended")) == MENDED | {"c": [CAT]}


def test_nothing_is_written_if_the_files_agree_on_no_mend(apply, tmp_path):
    row = "c.jpg,missing label,0.5,dog,40,40,60,70,,,,,,"
    (tmp_path / "other.csv").write_text(f"{HEADER}{row}reject\n")
    done = apply(f"{HEADER}{row}accept\n", "data", "mended", "--apply", "other.csv")
    assert done.status == 1 and "agree on none of the 1" in done.err
    assert not (tmp_path / "mended").exists()


TRIANGLE = [10, 10, 30, 10, 10, 30]


def mended_cat(apply, row, *cats):
    """The one annotation that is left when a row is applied to an image with these cats."""
    labels = Path("data/labels.json")
    content = json.loads(labels.read_text())
    content["annotations"] = [{"image_id": "c", "category_id": 0, "bbox": [10, 10, 20, 20]} | c for c in cats]
    labels.write_text(json.dumps(content))
    assert apply(f"{HEADER}c.jpg,{row},accept\n", "data", "mended.json").status == 0
    [annotation] = json.loads(Path("mended.json").read_text())["annotations"]
    return annotation


def test_an_outline_that_is_as_loose_as_its_box_moves_with_it(apply):
    cat = mended_cat(
        apply, "loose box,1,cat,10,10,30,30,,15,12,55,42", {"segmentation": [TRIANGLE], "area": 200}
    )
    assert cat["bbox"] == [15, 12, 40, 30]
    assert cat["segmentation"] == [pytest.approx([15, 12, 55, 12, 15, 42])]
    assert cat["area"] == pytest.approx(40 * 30 / 2)


def test_a_bitmap_moves_with_its_box(apply):
    mask = np.zeros((80, 100), bool)
    mask[10:30, 10:20] = mask[10:20, 20:30] = True
    cat = mended_cat(apply, "loose box,1,cat,10,10,30,30,,17,13,37,33", {"segmentation": encoded(mask)})
    assert (decoded(cat["segmentation"], 100, 80) == np.roll(mask, (3, 7), (0, 1))).all()


def test_an_outline_that_fits_the_new_box_better_stays_as_it_was_drawn(apply):
    drawn = {"bbox": [5, 5, 40, 40], "segmentation": [TRIANGLE], "area": 200}
    cat = mended_cat(apply, "loose box,1,cat,5,5,45,45,,11,10,30,31", drawn)
    assert (cat["bbox"], cat["segmentation"], cat["area"]) == ([11, 10, 19, 21], [TRIANGLE], 200)


def test_removing_a_duplicate_keeps_the_objects_only_outline(apply):
    cat = mended_cat(apply, "duplicate,1,cat,10,10,30,30,,,,,", {}, {"segmentation": [TRIANGLE]})
    assert cat["segmentation"] == [TRIANGLE]


def test_a_moved_box_keeps_what_else_is_known_of_its_object(apply):
    apply(HEADER + DECISIONS)
    dataset = frcnn.read_dataset("data")
    dataset.samples[0].objects[["visible", "score", "difficult"]] = 0.5, 0.75, True
    dog = frcnn.mend_dataset(dataset, "decisions.csv").samples[0].objects[1]
    assert (dog["box"][0], dog["visible"], dog["score"], dog["difficult"]) == (55.5, 0.5, 0.75, True)


def test_mending_a_dataset_in_python_leaves_the_given_one_alone(apply):
    apply(HEADER + DECISIONS)
    dataset = frcnn.read_dataset("data")
    mended = frcnn.mend_dataset(dataset, "decisions.csv")
    assert (contents(dataset), contents(mended)) == (LABELS, MENDED)
    assert mended.samples[0].objects["area"].tolist() == [400, 1600]


def test_a_person_may_correct_a_proposal(apply):
    apply(HEADER + "c.jpg,missing label,1,dog,40,40,60,70,Cat,45,45,160,70,y\n")
    assert contents(frcnn.read_dataset("mended"))["c"] == [CAT, ("cat", 45, 45, 100, 70)]


def test_decisions_cannot_be_applied_twice(apply, tmp_path):
    write_coco(tmp_path / "again", MENDED)
    done = apply(HEADER + DECISIONS, "again")
    assert done.status == 1 and "none of the 5 accepted mends fits" in done.err
    assert not (tmp_path / "mended").exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.jpg,box on nothing,1,cat,10,10,30,30,,,,,,accept", "no images are called gone.jpg"),
        ("c.jpg,box on nothing,1,cat,15,10,30,30,,,,,,accept", "there is no cat at 15, 10, 30, 30"),
        ("c.jpg,box on nothing,1,dog,10,10,30,30,,,,,,accept", "there is no dog at"),
        ("c.jpg,wrong class,1,cat,10,10,30,30,dgo,,,,,accept", "'dgo' is not one of the dataset's"),
        ("c.jpg,missing label,1,cat,200,10,230,30,,,,,,accept", "covers no part of the image"),
        ("b.jpg,duplicate,1,cat,10,10,30,30,,,,,,accept", "is now that object's only label"),
    ],
)
def test_a_mend_that_does_not_fit_is_named_and_the_others_are_applied(row, message, apply):
    done = apply(f"{HEADER}{DECISIONS}{row}\n")
    assert all(fact in done.err for fact in (message, "decisions.csv, line 9", "Applied 5 of 6"))
    assert contents(frcnn.read_dataset("mended")) == MENDED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a CSV file with the columns"),
        (HEADER + "c.jpg,duplicate,1,cat,1,1,3,3,,,,,,\n", "holds no decision"),
        (HEADER + "c.jpg,duplicate,1,cat,1,1,3,3,,,,,,maybe\n", "line 2: the decision is 'maybe'"),
        (HEADER + "c.jpg,odd,1,cat,1,1,3,3,,,,,,yes\n", "line 2: the kind is 'odd'"),
        (HEADER + "c.jpg,loose box,1,cat,1,1,3,3,,1,1,3,,yes\n", "line 2: new_y2 is ''"),
        (HEADER + "c.jpg,wrong class,1,cat,1,1,3,3,,,,,,yes\n", "needs the right one"),
    ],
)
def test_a_faulty_file_is_refused(text, message, apply, tmp_path):
    done = apply(text)
    assert done.status == 1 and message in done.err and not (tmp_path / "mended").exists()


def test_images_with_one_name_are_told_apart_and_other_splits_are_no_misfits(apply, tmp_path):
    for split in ("train", "val"):
        write_voc(tmp_path / "two" / split, {"0001": [CAT, DOG]})
    text = (
        f"{HEADER}train/0001.jpg,box on nothing,1,cat,10,10,30,30,,,,,,accept\n"
        "val/0001.jpg,box on nothing,1,dog,50,20,90,60,,,,,,accept\n"
        "test/0001.jpg,box on nothing,1,cat,10,10,30,30,,,,,,accept\n"
    )
    assert "Applied 2 of 3" in apply(text, "two", "mended", "--split", "val").err
    assert contents(frcnn.read_dataset("mended")) == {"0001": [CAT]}
    # The folder of one split is a dataset too, whose names start further down.
    assert "Applied 1 of 3" in apply(text, "two/train", "part").err
    assert contents(frcnn.read_dataset("part")) == {"0001": [DOG]}


def test_boxes_are_sought_where_the_review_saw_them_after_clipping(apply, tmp_path):
    write_coco(tmp_path / "over", {"a": [("cat", 80, 10, 130, 30), DOG]})
    assert Image.open(tmp_path / "over/a.jpg").width == 100
    apply(HEADER + "a.jpg,box on nothing,1,cat,80,10,100,30,,,,,,accept\n", "over")
    assert contents(frcnn.read_dataset("mended")) == {"a": [DOG]}
