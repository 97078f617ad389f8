"""A written dataset appears whole, mixes with no other, and suits the tool that reads it."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import yaml
from PIL import ExifTags, Image

import frcnn
from frcnn.utils.files import was_cut_short
from layouts import contents, write_coco, write_files, write_image, write_voc

CAT = [("cat", 10, 20, 50, 60)]
MODEL = Path(__file__).parents[1] / "stored/fc42612/model.onnx"


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def data(tmp_path):
    write_voc(tmp_path / "data", dict.fromkeys("abc", CAT))
    return tmp_path / "data"


@pytest.mark.parametrize("exists", [False, True], ids=["new folder", "empty folder"])
@pytest.mark.parametrize(
    "fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=["Ctrl-C", "disk"]
)
def test_a_stopped_conversion_leaves_nothing(fault, exists, data, tmp_path, monkeypatch):
    def fail(*_):
        raise fault

    if exists:
        (tmp_path / "out").mkdir()
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(Path, "write_bytes", fail)  # the labels, which follow the images
    with pytest.raises(type(fault)):
        frcnn.write_dataset(data, tmp_path / "out", "yolo")
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("moves", [0, 1, 2])
@pytest.mark.parametrize("is_killed", [False, True])
def test_prelabels_that_stop_between_their_last_moves_are_finished(
    is_killed, moves, data, tmp_path, monkeypatch
):
    found = [
        frcnn.Detections(image.boxes, image.scores, image.labels, ("cat",), 100, 80, image.path)
        for image in frcnn.read_dataset(data)
    ]
    frcnn.write_detections(found, tmp_path / "whole", "yolo")
    (out := tmp_path / "out").mkdir()
    move, calls = shutil.move, []

    def interrupted(*paths):
        calls.append(paths)
        if len(calls) == moves + 1 or (is_killed and len(calls) > moves):
            raise KeyboardInterrupt
        move(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", interrupted)
        if is_killed:
            patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        frcnn.write_detections(found, out, "yolo")
    if is_killed:
        assert was_cut_short(out)
        assert not (out / "images").exists()
        frcnn.write_detections(found, out, "yolo")
    assert files_in(out) == files_in(tmp_path / "whole")


def test_the_same_conversion_finishes_a_part_and_replaces_no_correction(data, tmp_path):
    frcnn.write_dataset(data, out := tmp_path / "out", "yolo")
    whole = files_in(out)
    (out / "labels/b.txt").unlink()
    frcnn.write_dataset(data, out, "yolo")
    assert files_in(out) == whole
    (out / "labels/b.txt").write_text("")
    with pytest.raises(frcnn.FrcnnError, match=r"b\.txt exists already"):
        frcnn.write_dataset(data, out, "yolo")


@pytest.mark.parametrize("target", ["voc", "labelme", "coco"])
def test_a_folder_with_another_dataset_is_refused_and_one_with_notes_is_not(target, data, tmp_path):
    write_voc(tmp_path / "other", {"z": CAT})
    frcnn.write_dataset(tmp_path / "other", write_files(tmp_path / "out", {"README.md": "Mine"}), "voc")
    before = files_in(tmp_path / "out")
    with pytest.raises(frcnn.FrcnnError, match="holds images or labels already"):
        frcnn.write_dataset(data, tmp_path / "out", target)
    assert files_in(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format yolo --out photos", "would double the dataset photos"),
        ("--format coco --out photos/labels", "would double the dataset photos"),
        ("--format yolo --out taken", "holds images or labels already"),
        ("--format voc-results --out new", "would call both"),
        ("--format voc-results --out new --benchmark truth", "are one image of truth"),
    ],
)
def test_a_clash_is_refused_before_any_detection(options, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(
        write_files(tmp_path, dict.fromkeys(["photos/a.jpg", "photos/day2/a.jpg", "taken/images/a.jpg"]))
    )
    write_voc(tmp_path / "truth", {"a": CAT})
    before = files_in(tmp_path)
    done = cli("detect", "photos", "--model", MODEL, *options.split())
    assert (done.status, done.out, files_in(tmp_path)) == (1, "", before)
    assert message in done.err


@pytest.mark.parametrize(("outlined", "fields"), [("abc", 9), ("a", 5)])
def test_yolo_rows_are_all_polygons_or_all_boxes(outlined, fields, tmp_path, caplog):
    write_coco(tmp_path / "in", dict.fromkeys("abcd", CAT))
    content = json.loads((tmp_path / "in/labels.json").read_text())
    for entry in content["annotations"][: len(outlined)]:
        entry["segmentation"] = [[10, 40, 30, 20, 50, 40, 30, 60]]
    write_files(tmp_path / "in", {"labels.json": content})
    frcnn.write_dataset(tmp_path / "in", tmp_path / "out", "yolo")
    assert [len(path.read_text().split()) for path in (tmp_path / "out/labels").iterdir()] == [fields] * 4
    assert ("task" in yaml.safe_load((tmp_path / "out/data.yaml").read_text())) == (fields > 5)
    assert "yolo cannot hold everything: 1 " in caplog.text


def test_ultralytics_finds_no_unlabelled_photo_among_its_images(data, tmp_path):
    write_image(data / "todo.jpg")
    frcnn.write_dataset(data, out := tmp_path / "out", "yolo")
    listed = out / yaml.safe_load((out / "data.yaml").read_text())["train"]
    assert sorted(path.stem for path in listed.rglob("*")) == ["a", "b", "c"]
    assert (out / "unlabelled/todo.jpg").exists()


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("yolo", "a.png b.jpg c.tif d.heic e.png f.png"),
        ("labelstudio", "a.png b.jpg c.png d.jpg e.png f.png"),
        ("labelme", "a.png b.jpg c.tif d.jpg e.png f.png"),
        ("coco", "a.gif b.jfif c.tif d.heic e.jpg f.png"),
    ],
)
def test_images_are_copied_in_a_form_that_the_tool_opens(target, names, tmp_path):
    picture = Image.new("RGB", (100, 80))
    picture.paste("white", (10, 20, 50, 60))
    write_voc(source := tmp_path / "in", dict.fromkeys("abcdef", CAT))
    for path in source.glob("*.jpg"):
        path.unlink()
    for name, kind in {"a.gif": "GIF", "b.jfif": "JPEG", "c.tif": "TIFF", "e.jpg": "GIF"}.items():
        picture.save(source / name, kind)
    pillow_heif.from_pillow(picture).save(source / "d.heic")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    picture.rotate(90, expand=True).save(source / "f.png", exif=exif)

    frcnn.write_dataset(source, tmp_path / "out", target)
    written = frcnn.read_dataset(tmp_path / "out")
    assert contents(written, 3) == dict.fromkeys("abcdef", CAT)
    paths = [sample.path for sample in written.samples]
    assert [path.name for path in paths] == names.split()
    assert paths[1].read_bytes() == (source / "b.jfif").read_bytes()
    for path in paths if target == "labelstudio" else ():
        with Image.open(path, formats=["JPEG", "PNG"]) as copy:
            assert ExifTags.Base.Orientation not in copy.getexif()
            assert abs(np.asarray(copy, float) - np.asarray(picture)).mean() < 3
