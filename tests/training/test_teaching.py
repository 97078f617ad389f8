"""Learning from images that a teacher has labelled."""

import json
import math
from dataclasses import replace

import av
import pytest
from PIL import Image

import frcnn
from frcnn.config.recipe import Distillation
from frcnn.structures.provenance import file_digests, split_digests
from frcnn.training.budget import Budget
from frcnn.training.teacher import pseudo_labelled, taught_classes, unlabelled_files
from frcnn.weights.model_file import read_header
from shapes import CLASSES, SMALL_DENSE_MODEL, as_options

STUDENT = {"preset": "fast", "settings": SMALL_DENSE_MODEL, "precision": "float32"}


def labelled_by(teacher, source, known, folder, seconds=math.inf):
    taught = taught_classes(teacher.classes, known.classes, "it")
    return pseudo_labelled(
        unlabelled_files(source), teacher, taught, known, Distillation(), folder, Budget(seconds=seconds)
    )


def test_unlabelled_photos_teach_what_eight_labelled_ones_cannot(few_shapes, shapes, student_run):
    assert frcnn.evaluate(shapes, frcnn.load(student_run, precision="float32")).summary["AP50"] > 0.6
    # The small dataset's held-out photos lie among the unlabelled ones too, under other names.
    seen = split_digests(read_header(student_run).provenance.trained_on)
    assert 60 < len(seen) <= 96 - 2  # the teacher finds nothing in the empty ones
    assert seen.isdisjoint(file_digests((few_shapes / "test").glob("*.png")))


def test_frames_of_videos_are_labelled_and_damaged_files_are_skipped(shapes, detector, tmp_path, caplog):
    photo = max(frcnn.read_dataset(shapes).split("test"), key=len)
    with av.open(str(tmp_path / "clip.mp4"), "w") as container:
        stream = container.add_stream("libx264", 4, width=photo.width, height=photo.height)
        for _ in range(10):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(photo.path))))
        container.mux(stream.encode())
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8")
    (tmp_path / "cut.mp4").write_bytes(b"no video")
    known = frcnn.read_dataset(shapes).split("val")
    frames = labelled_by(detector, tmp_path, known, tmp_path / "kept")
    assert [len(frame.objects) for frame in frames] == [len(photo)] * 3  # at 0, 1 and 2 seconds
    assert ("cut.jpg" in caplog.text, "cut.mp4" in caplog.text) == (True, True)


def test_a_short_time_is_said_aloud_and_a_resumed_run_gets_the_same_images(
    shapes, detector, tmp_path, caplog
):
    known = frcnn.read_dataset(shapes).split("val")
    (first,) = labelled_by(detector, shapes / "test", known, tmp_path, seconds=0)
    assert "time for 1 of the 24" in caplog.text
    (again,) = labelled_by(detector, shapes / "test", known, tmp_path)
    assert (again.path, again.objects["box"].tolist()) == (first.path, first.objects["box"].tolist())


def test_a_class_that_the_teacher_lacks_is_no_background_in_its_images(shapes, detector, tmp_path, caplog):
    known = replace(frcnn.read_dataset(shapes).split("val"), classes=("star", "WEDGE"))
    samples = labelled_by(detector, shapes / "test", known, tmp_path)
    assert {sample.verified for sample in samples} == {frozenset({"WEDGE"})}
    assert {label for sample in samples for label in sample.objects["label"]} == {1}
    assert "does not know star" in caplog.text
    with pytest.raises(frcnn.FrcnnError, match="knows none"):
        taught_classes(CLASSES, ["star"], "it")


def test_images_that_the_teacher_doubts_are_left_out_aloud(few_shapes, tmp_path, caplog):
    scores = {"sure": [0.9, 0.8, 0.3], "doubted": [0.9, 0.4, 0.3], "empty": []}
    stored = [
        {
            "path": name,
            "size": [9, 9],
            "boxes": [[0, 0, 5, 5]] * len(s),
            "names": ["disc"] * len(s),
            "scores": s,
        }
        for name, s in scores.items()
    ]
    (tmp_path / "labels.json").write_text(json.dumps(stored))
    (kept,) = pseudo_labelled(
        [], None, {}, frcnn.read_dataset(few_shapes), Distillation(), tmp_path, Budget()
    )
    assert (kept.path.name, len(kept.objects), len(kept.regions)) == ("sure", 2, 1)
    assert "leaving out 2 of the 3" in caplog.text


def test_a_student_learns_from_its_labels_if_the_teacher_doubts_every_image(
    few_shapes, shapes, run, tmp_path
):
    options = STUDENT | {"settings": SMALL_DENSE_MODEL | {"distillation.threshold": 1}}
    frcnn.train(few_shapes, tmp_path, teacher=run, unlabelled=shapes / "val", epochs=1, **options)
    assert json.loads((tmp_path / "settings.json").read_text())["training_images"] == 8


def test_a_stopped_student_goes_on(few_shapes, shapes, run, tmp_path):
    def stop(_):
        raise KeyboardInterrupt

    options = {"teacher": run, "unlabelled": shapes / "val", "epochs": 2, **STUDENT}
    with pytest.raises(KeyboardInterrupt):
        frcnn.train(few_shapes, tmp_path, on_epoch=stop, **options)
    count = json.loads((tmp_path / "settings.json").read_text())["training_images"]
    frcnn.train(few_shapes, tmp_path, resume=True, **options)
    assert 8 < count == len(split_digests(read_header(tmp_path).provenance.trained_on)) <= 8 + 12
    assert not (tmp_path / "frcnn-resume").exists()


def test_mistakes_are_refused_in_words(few_shapes, run, tmp_path, cli):
    (tmp_path / "empty").mkdir()
    for arguments, words in (
        (("--unlabelled", few_shapes), "give one with --teacher"),
        (("--teacher", run), "give them with --unlabelled"),
        (("--teacher", tmp_path / "absent", "--unlabelled", few_shapes), "does not exist"),
        (("--teacher", run, "--unlabelled", tmp_path / "empty"), "holds no images or videos"),
        (("--teacher", run, "--unlabelled", few_shapes), "in the labelled data as well"),
    ):
        options = ("--preset", "fast", "--out", tmp_path / "run", *as_options(SMALL_DENSE_MODEL))
        result = cli("train", few_shapes, *options, *arguments)
        assert (result.status, words in " ".join(result.err.split())) == (1, True), result.err
