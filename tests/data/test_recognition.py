"""Finding a dataset's files, deciding on their format, and accounting for the rest."""

import cProfile
import json
import os
import zipfile

import pytest

import frcnn
import growth
from frcnn.data.files import walk
from layouts import contents, write_files, write_voc
from tool_files import bndbox, coco, createml, voc

CAT = [("cat", 10, 20, 50, 60)]
CAT_XML = voc(bndbox(11, 21, 50, 60))


@pytest.mark.parametrize("stray", ["<annotation/>", voc(bndbox(1, 1, 2, 2), "old")])
def test_one_stray_file_does_not_hide_a_folder_of_labels(stray, tmp_path):
    files = {f"{stem}.jpg": None for stem in "abc"} | {
        f"{stem}.json": createml(f"{stem}.jpg") for stem in "abc"
    }
    dataset = frcnn.read_dataset(write_files(tmp_path, files | {"a.xml": stray}))
    assert contents(dataset) == dict.fromkeys("abc", CAT)
    assert ["a.xml was not read" in warning for warning in dataset.warnings] == [True]


def test_a_complete_copy_in_a_common_format_is_preferred_and_half_of_one_is_not(tmp_path):
    write_voc(tmp_path, dict.fromkeys("ab", CAT))
    write_files(tmp_path, {f"gt/{stem}.txt": "cat 10 20 50 60" for stem in "ab"})
    assert frcnn.read_dataset(tmp_path).format == "voc"
    write_files(
        tmp_path, {f"gt/{stem}.txt": "cat 10 20 50 60" for stem in "cd"} | {"c.jpg": None, "d.jpg": None}
    )
    with pytest.raises(frcnn.FrcnnError, match=r"more than one format: voc .* and text "):
        frcnn.read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "is_listed"),
    [
        ("b.json", {"things": [{"boundingBox": [1, 2, 3, 4]}]}, True),
        ("b.txt", "1 2 3 4 5 6 7", True),
        ("more.csv", "a.jpg,1,2,3,4,5,6,7,8,9", True),
        ("instances_val.json", "", True),
        ("train.record", b"\0", True),
        ("settings.json", {"theme": "dark"}, False),
        ("notes.txt", "Labelled in May", False),
        ("found.json", [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 1}], False),
    ],
)
def test_check_lists_what_looks_like_labels_and_was_not_read(name, content, is_listed, tmp_path):
    write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "a.xml": CAT_XML, name: content})
    assert (
        any(f"{name} was not read" in problem.message for problem in frcnn.check_dataset(tmp_path))
        == is_listed
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "10 20 50 20 50 60 10 60", "most resemble dota"),
        ("a.txt", "cat 0 0 0 10 20 50 60 1", "most resemble kitti"),
        ("a.txt", "0 10 20 50 60", "--format text reads, or YOLO's"),
        ("z.txt", "0 0.5 0.5 0.1 0.1", "most resemble yolo.*no image has its name"),
        ("x.json", {"imagePath": "a.jpg", "imageData": None}, "most resemble labelme.*lacks `shapes`"),
        (
            "x.json",
            {"file": {"1": {"fname": "a.jpg"}}, "metadata": {"1": {"vid": "1", "xy": []}}},
            "resemble via",
        ),
        ("x.json", {"theme": "dark"}, "JSON in no known format; among its keys are `theme`"),
        ("x.json", "{oops", "is not JSON"),
        ("x.zip", b"", "name that file"),
    ],
)
def test_a_refusal_names_what_the_files_resemble(name, content, cause, tmp_path):
    with pytest.raises(frcnn.FrcnnError, match=cause):
        frcnn.read_dataset(write_files(tmp_path, {"a.jpg": None, name: content}))


def test_results_are_not_taken_for_a_dataset(tmp_path):
    write_files(tmp_path, {"x.json": coco({"bbox": [1, 2, 3, 4], "score": 1})["annotations"]})
    with pytest.raises(frcnn.FrcnnError, match="holds a detector's results"):
        frcnn.read_dataset(tmp_path / "x.json")


def test_frames_with_one_name_find_their_own_folders(tmp_path):
    videos = [f"video{number}" for number in range(12)]
    content = coco() | {
        "images": [{"id": video, "file_name": f"/old/frames/{video}/1.jpg"} for video in videos]
    }
    write_files(tmp_path, {f"frames/{video}/1.jpg": None for video in videos[1:]} | {"x.json": content})
    samples = frcnn.read_dataset(tmp_path).samples
    assert [s.path.parent.name for s in samples] == videos
    assert [s.path.exists() for s in samples] == [False] + [True] * 11


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_folders_that_link_to_each_other_are_listed_once(count, tmp_path):
    write_files(tmp_path, {f"{number}/a.txt": "" for number in range(count)})
    for source in range(count):
        (tmp_path / f"{source}/loop").symlink_to("loop")
        for target in range(count):
            (tmp_path / f"{source}/to{target}").symlink_to(tmp_path / str(target))
    assert list(walk(tmp_path)) == [tmp_path / f"{number}/a.txt" for number in range(count)]


def test_two_splits_may_link_to_one_folder_of_images(tmp_path):
    write_files(tmp_path, {"store/a.jpg": None, "data/notes": ""})
    for split in ("train", "val"):
        (tmp_path / "data" / split).symlink_to(tmp_path / "store")
    assert [path.parent.name for path in walk(tmp_path / "data")] == ["data", "train", "val"]


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    for split in ("train", "val"):
        write_voc(tmp_path / split, {"a": CAT})
    scandir = os.scandir

    def refuse_val(path):  # permissions do not stop root, who may run the tests
        if os.fspath(path).endswith("val"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_val)
    assert frcnn.read_dataset(tmp_path).warnings == (
        f"{tmp_path / 'val'} cannot be read (Permission denied); its files were left out",
    )


@pytest.fixture
def zipped(tmp_path, monkeypatch):
    monkeypatch.setenv("FRCNN_HOME", str(tmp_path / "home"))

    def write(members):
        with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return tmp_path / "export.zip"

    return write


@pytest.mark.parametrize(("prefix", "splits"), [("", ()), ("my test project/", ()), ("valid\\", ("val",))])
def test_an_archive_is_a_dataset(prefix, splits, zipped, tmp_path):
    photo = (write_files(tmp_path, {"é.jpg": None}) / "é.jpg").read_bytes()
    path = zipped({f"{prefix}é.jpg": photo, f"{prefix}é.xml": CAT_XML, "__MACOSX/._é.xml": "junk"})
    for _ in range(2):
        dataset = frcnn.read_dataset(path)
        assert (contents(dataset), dataset.splits, dataset.warnings) == ({"é": CAT}, splits, ())
        assert dataset.samples[0].path.read_bytes() == photo
    assert len(list((tmp_path / "home/archives").iterdir())) == 1


@pytest.mark.parametrize("name", ["../../../up.xml", "/abs.xml", "..\\up.xml", "C:/up.xml"])
def test_an_archive_never_unpacks_outside_its_folder(name, zipped, tmp_path):
    path = zipped({"a.xml": CAT_XML, name: CAT_XML})
    with pytest.raises(frcnn.FrcnnError, match="outside its folder"):
        frcnn.read_dataset(path)
    assert list(tmp_path.iterdir()) == [path]


def test_an_archive_past_the_limit_or_cut_short_is_refused(zipped, tmp_path):
    with pytest.raises(frcnn.FrcnnError, match=r"export\.zip would unpack to 101 MB"):
        frcnn.read_dataset(zipped({"a.xml": bytes(101 * 10**6)}))
    path = zipped({"a.xml": CAT_XML})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(frcnn.FrcnnError, match=r"export\.zip cannot be unpacked"):
        frcnn.read_dataset(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("layout", ["coco", "yolo"])
def test_the_work_grows_in_line_with_folders_that_repeat_their_names(layout, tmp_path):
    def calls(folders):
        growth.write(tmp_path / str(folders), layout, folders)
        with cProfile.Profile() as profile:
            frcnn.read_dataset(tmp_path / str(folders))
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(100) < 12 * calls(10)


YOLO_CAT = {"classes.txt": "cat", "images/a.jpg": None, "labels/a.txt": "0 0.3 0.5 0.4 0.5"}


@pytest.mark.parametrize(
    "predictions",
    [
        {"runs/detect/predict/b.jpg": None, "runs/detect/predict/labels/b.txt": "0 0.5 0.5 0.2 0.2"},
        {"dets/a.txt": "0 0.5 0.5 0.2 0.2 0.9"},
    ],
)
def test_predictions_beside_yolo_labels_are_no_labels(predictions, tmp_path):
    dataset = frcnn.read_dataset(write_files(tmp_path, YOLO_CAT | predictions))
    assert contents(dataset) == {"a": CAT}
    assert ["a detector's results" in warning for warning in dataset.warnings] == [True]


def test_predictions_are_read_where_they_are_alone_declared_or_named(tmp_path):
    write_files(tmp_path, {f"runs/detect/predict/{name}": content for name, content in YOLO_CAT.items()})
    alone, named = map(frcnn.read_dataset, (tmp_path, tmp_path / "runs/detect/predict"))
    assert contents(alone) == contents(named) == {"a": CAT}
    assert (len(alone.warnings), len(named.warnings)) == (1, 0)
    config = "names: [cat]\ntrain: runs/detect/predict/images\nval: images"
    declared = frcnn.read_dataset(write_files(tmp_path, YOLO_CAT | {"data.yaml": config}))
    assert (len(declared), declared.warnings) == (2, ())


def test_labels_in_a_folder_called_detection_are_labels(tmp_path):
    files = {f"detection/{name}": content for name, content in YOLO_CAT.items()}
    dataset = frcnn.read_dataset(write_files(tmp_path, files | YOLO_CAT))
    assert (len(dataset), dataset.warnings) == (2, ())


@pytest.mark.parametrize("column", ["confidence", "scores"])
def test_a_table_of_confidences_gives_way_to_one_of_labels(column, tmp_path):
    header = f"image,class,x1,y1,x2,y2,{column}\n"
    write_files(tmp_path, {"found/b.jpg": None, "found/x.csv": header + "b.jpg,cat,10,20,50,60,0.87"})
    alone = frcnn.read_dataset(tmp_path)
    assert contents(alone) == {"b": CAT}
    assert ["taken for labels" in warning for warning in alone.warnings] == [True]
    both = frcnn.read_dataset(
        write_files(tmp_path, {"a.jpg": None, "y.csv": header + "a.jpg,cat,10,20,50,60,1"})
    )
    assert contents(both) == {"a": CAT}
    assert ["x.csv was not read: a table with confidences" in warning for warning in both.warnings] == [True]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": "a.jpg cat 10 20 50 60"}, r"a\.txt is in no known format"),
        ({"a.txt": "1\n10 20 50 60"}, r"a\.txt is in no known format"),
        (
            {"list.txt": "a.jpg" + " 10 20 50 60 0" * 2, "data.yaml": "names: [cat]"},
            r"list\.txt is in no known format",
        ),
        ({"labels.txt": json.dumps(coco({"bbox": [1, 2, 3, 4]}))}, r"labels\.txt holds JSON"),
        ({"gt/short.txt": "1,1,10,20,40,40,1,1,1"}, r"resemble mot: .* not called gt\.txt"),
    ],
)
def test_a_refusal_of_text_files_names_the_one_with_the_boxes(files, cause, tmp_path):
    with pytest.raises(frcnn.FrcnnError, match=cause):
        frcnn.read_dataset(write_files(tmp_path, {"a.jpg": None} | files))
