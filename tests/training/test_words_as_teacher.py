"""Training from words. The teacher is a stand-in that knows the truth, unless a test says otherwise."""

import json
import shutil

import numpy as np
import pytest

import frcnn
from frcnn.api.training_data import training_dataset
from frcnn.config.recipe import Distillation
from frcnn.structures.provenance import file_digests, split_digests
from frcnn.training.teacher import PseudoLabels
from frcnn.training.word_labels import with_one_word_each, word_thresholds
from frcnn.weights.model_file import read_header
from shapes import CLASSES, HOLDING_OUT, SMALL_DENSE_MODEL, as_options

SETTINGS = SMALL_DENSE_MODEL | HOLDING_OUT | {"input.long_side": 64}
STUDENT = {"preset": "fast", "settings": SETTINGS, "precision": "float32", "epochs": 1}


@pytest.fixture
def photos(shapes, tmp_path):
    """A folder of twelve photos that nobody has labelled."""
    (folder := tmp_path / "photos").mkdir()
    for number in range(40, 52):
        shutil.copy(shapes / f"train/train{number}.png", folder)
    return folder


@pytest.fixture
def teachers(detector, monkeypatch):
    """The trained model of the shapes takes the zero-shot model's place. This lists each loading of it."""
    loaded = []

    def load(_, words, *__, **___):
        loaded.append(words)
        return detector._backend

    monkeypatch.setattr("frcnn.training.word_labels.load_word_backend", load)
    return loaded


def settings_of(run):
    return json.loads((run / "settings.json").read_text())


@pytest.mark.slow
def test_photos_and_words_alone_give_a_model(photos, word_model, cli, tmp_path):
    options = as_options(SETTINGS | {"distillation.ignored_threshold": 0.01})
    options += ["--preset", "fast", "--epochs", 1, "--teacher", word_model, "--out", tmp_path / "run"]
    result = cli("train", photos, "--words", "red disc, block", *options)
    assert "agreement with it" in " ".join(result.err.split()), result.err
    assert frcnn.load(tmp_path / "run").classes == ("red disc", "block")


@pytest.mark.slow
def test_labels_rule_and_alone_validate(photos, few_shapes, teachers, tmp_path):
    labelled = frcnn.read_dataset(few_shapes).split("train")
    shutil.copy(labelled[0].path, photos / "copy.png")
    frcnn.train([photos, labelled], tmp_path / "run", words=CLASSES, **STUDENT)
    settings = settings_of(tmp_path / "run")
    assert {str(image.path) for image in labelled} > set(settings["validation_images"]) > set()
    seen = split_digests(read_header(tmp_path / "run").provenance.trained_on)
    assert len(seen) == settings["training_images"]  # so the copy was not learned a second time
    assert len(seen & set(file_digests(photos.glob("train*")))) >= 8


@pytest.mark.slow
def test_a_stopped_run_keeps_the_teachers_labels(photos, teachers):
    def stop(_):
        raise KeyboardInterrupt

    out = photos / "run"
    options = STUDENT | {"words": CLASSES, "epochs": 2}
    with pytest.raises(KeyboardInterrupt):
        frcnn.train(photos, out, on_epoch=stop, **options)
    with pytest.raises(frcnn.FrcnnError, match="was started with"):
        frcnn.train(photos, out, resume=True, **options | {"words": CLASSES[:2]})
    frcnn.train(photos, out, resume=True, **options)
    assert len(teachers) == 1
    assert len(split_digests(read_header(out).provenance.trained_on)) == settings_of(out)["training_images"]


@pytest.mark.slow
def test_mistakes_are_refused_before_the_teacher_works(photos, few_shapes, teachers, tmp_path):
    for data, options, words in (
        (photos, {"preset": "absent"}, "no preset"),
        (photos, {"settings": {"backbone.width": 2}}, "would do nothing"),
        (few_shapes, {}, "none to label"),
        (tmp_path / "absent", {}, "does not exist"),
    ):
        with pytest.raises(frcnn.FrcnnError, match=words):
            frcnn.train(data, tmp_path / "run", words=CLASSES, **STUDENT | options)
    assert not teachers
    never_sure = SETTINGS | {"distillation.threshold": 1, "distillation.ignored_threshold": 1}
    with pytest.raises(frcnn.FrcnnError, match="found no disc or block or wedge"):
        frcnn.train(photos, tmp_path / "run", words=CLASSES, **STUDENT | {"settings": never_sure})


def test_photos_beside_a_file_of_labels_are_unlabelled_and_a_new_word_is_no_background(photos, tmp_path):
    labels = {
        "images": [{"id": 1, "file_name": "train40.png"}],
        "categories": [{"id": 1, "name": "Disc"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}],
    }
    (photos / "labels.json").write_text(json.dumps(labels))
    nothing = dict.fromkeys(["format", "classes", "class_map", "unlabelled"])
    dataset = training_dataset(photos, tmp_path / "run", tmp_path, words=["star", "disc"], **nothing)
    assert dataset.classes == ("Disc", "star")
    assert len(dataset.awaiting_labels()) == 11
    assert [sample.verified for sample in dataset.only_labelled().samples] == [{"Disc"}]


def test_the_rarer_word_wins_a_box_and_a_faint_word_gets_a_lower_threshold():
    boxes = [[20 * place, 0, 20 * place + 10, 10] for place in range(19)]
    fish = PseudoLabels("a", (400, 10), boxes, ["fish"] * 19, [0.9] * 19)
    # Of 20 fish and one shark: 0.6 / sqrt(25) = 0.12, and 0.4 / sqrt(6) = 0.16.
    both = PseudoLabels("b", (400, 10), boxes[:1] * 2, ["fish", "shark"], [0.6, 0.4])
    labels = with_one_word_each([fish, both, PseudoLabels("c", (9, 9), [], [], [])])
    assert [image.names for image in labels] == [["fish"] * 19, ["shark"], []]
    np.testing.assert_array_equal(labels[1].boxes, boxes[:1])
    assert word_thresholds(labels, Distillation(threshold=0.35)) == {"fish": 0.35, "shark": 0.6 * 0.4}
