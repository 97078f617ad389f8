"""A newcomer's first project: few labels, no splits, and the README's commands as they stand."""

import json
import re
import shutil
import time

import pytest
from PIL import Image

import frcnn
from frcnn.config.recipe import Recipe
from frcnn.data import cleaning
from frcnn.training.plan import splits
from layouts import write_image, write_voc, write_yolo
from shapes import HOLDING_OUT, SMALL_FROZEN_MODEL, as_options

CAT = [("cat", 10, 10, 50, 50)]


def train(cli, out, *arguments):
    done = cli("train", *arguments, "--out", out, "--epochs=1", *as_options(SMALL_FROZEN_MODEL | HOLDING_OUT))
    assert done.status == 0, done.err
    settings = json.loads((out / "settings.json").read_text())
    return done.err, settings["training_images"] + len(settings["validation_images"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unlabelled", "options", "used", "said"),
    [
        (9, [], 6, "9 of the 15 images have no label file, and were left out"),
        (
            9,
            ["--set=missing_labels=background"],
            15,
            "9 of the 15 images have no label file, and are taken as",
        ),
        (2, [], 8, "2 of the 8 images have no label file, and are taken as background"),
        (2, ["--set=missing_labels=skip"], 6, "2 of the 8 images have no label file, and were left out"),
    ],
)
def test_images_without_a_label_file(unlabelled, options, used, said, tmp_path, cli):
    write_yolo(tmp_path / "data", {f"cat{number}": CAT for number in range(4)} | {"empty": [], "bare": []})
    for number in range(unlabelled):
        write_image(tmp_path / f"data/new{number}.jpg")
    messages, count = train(cli, tmp_path / "run", tmp_path / "data", *options)
    assert count == used
    assert said in messages


def test_evaluating_data_without_splits_scores_the_held_out_images(shapes, tmp_path, cli):
    data = shutil.copytree(shapes / "test", tmp_path / "photos")
    messages, _ = train(cli, tmp_path / "run", data)
    held = len(json.loads((tmp_path / "run/settings.json").read_text())["validation_images"])
    assert f"Caution: with only {held} validation images" in messages
    assert "mAP" not in messages
    # The model knows its images under any name of its own or theirs.
    model = shutil.copy(tmp_path / "run/model.safetensors", tmp_path / "copy.safetensors")
    done = cli("evaluate", data.rename(tmp_path / "moved"), "--model", model, "--json")
    assert f"trained on {24 - held} of the 24 images, which were not scored" in done.err
    validated = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert json.loads(done.out)["images"] == held
    assert json.loads(done.out)["summary"]["AP"] == pytest.approx(validated["AP"], abs=0.02)


def test_scoring_images_that_were_trained_on_is_never_silent(shapes, run, detector, tmp_path, caplog):
    frcnn.evaluate(shapes, detector, split="test")
    assert "trained on" not in caplog.text
    frcnn.evaluate(shapes, detector, split="train")
    assert "trained on 96 of the 96 scored images" in caplog.text
    # A model that starts from another has seen that one's images too.
    later = frcnn.train(shapes / "val", tmp_path, weights=run, epochs=1, val_split="none")
    frcnn.evaluate(shapes / "train", later)
    assert caplog.text.count("trained on 96 of the 96 scored images") == 2


def test_a_dataset_without_splits_that_is_joined_to_one_with_them_is_trained_on(few_shapes, tmp_path, cli):
    write_voc(tmp_path / "more", {f"cat{number}": CAT for number in range(5)})
    messages, count = train(cli, tmp_path / "run", few_shapes, tmp_path / "more")
    assert count == 8 + 3 + 5
    assert "its 5 images join the train split" in messages


def write_listed(root, **lists):
    write_voc(root, {name: CAT for names in lists.values() for name in names})
    for path in root.glob("*.jpg"):
        Image.new("RGB", (100, 80)).save(path, comment=path.name)
    (root / "ImageSets/Main").mkdir(parents=True)
    for split, names in lists.items():
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(names))
    return root


def used_images(*folders):
    parts = splits.choose_splits(frcnn.read_dataset(*folders), None, None, Recipe())[:2]
    return "".join(sorted(sample.path.stem for part in parts for sample in part.samples))


def test_each_joined_dataset_gives_the_images_that_it_would_give_alone(tmp_path, caplog):
    first = write_listed(tmp_path / "first", trainval="abc", test="d")
    second = write_listed(tmp_path / "second", train="ef", val="g", night="h")
    assert used_images(first, second) == "abcefg"
    assert "h.jpg, are only in night and were left out" in caplog.text


def test_a_project_that_is_barely_begun_is_no_background_to_a_larger_dataset(tmp_path):
    write_yolo(tmp_path / "done", dict.fromkeys("abcdef", CAT))
    write_yolo(tmp_path / "begun", {"k": CAT})
    for name in ("done/g", "begun/x", "begun/y"):
        write_image(tmp_path / f"{name}.jpg")
    assert used_images(tmp_path / "done", tmp_path / "begun") == "abcdefgk"


def test_train_and_check_count_small_objects_at_one_size(tmp_path, cli):
    objects = [("ant", 10, 10, 12, 12), ("ant", 30, 30, 35, 35), ("ant", 50, 10, 90, 70)]
    write_voc(tmp_path / "data", {f"ant{number}": objects for number in range(4)})
    for path in (tmp_path / "data").glob("*.jpg"):
        Image.new("RGB", (500, 400)).save(path, comment=path.name)
    pattern = r"at an input of \d+ pixels, \d+ of its objects"
    checked = set(re.findall(pattern, cli("data", "check", tmp_path / "data").out))
    tiny = {key: value for key, value in SMALL_FROZEN_MODEL.items() if key != "input"}
    done = cli("train", tmp_path / "data", "--out", tmp_path / "run", "--minutes=0.001", *as_options(tiny))
    # An image is at most doubled, to a multiple of 14 pixels: the ants then measure 4, 10 and 97.
    assert set(re.findall(pattern, done.err)) == checked == {"at an input of 994 pixels, 1 of its objects"}
    assert "not the 994 that suit the objects, so 4 more of them measure under 8" in done.err


@pytest.mark.slow
def test_the_data_check_of_a_vast_dataset_takes_only_its_part_of_the_time(tmp_path, monkeypatch, caplog):
    write_voc(tmp_path / "data", {f"cat{number}": CAT for number in range(600)})
    # On a made-up clock, decoding an image takes half a second.
    start, inspect, decoded = time.monotonic(), cleaning.inspect_image, []
    monkeypatch.setattr(
        cleaning, "inspect_image", lambda path, **how: (decoded.append(path), inspect(path, **how))[1]
    )
    monkeypatch.setattr(time, "monotonic", lambda: start + len(decoded) / 2)
    monkeypatch.setattr(splits, "_MIN_CHECKED", 10, raising=False)
    monkeypatch.setattr("frcnn.training.budget._MAX_TIMED_EPOCHS", 1, raising=False)
    frcnn.train(tmp_path / "data", tmp_path / "run", minutes=5, settings=SMALL_FROZEN_MODEL)
    assert len(decoded) < 120  # of the 600 that five minutes hold
    assert re.search(r"time to check only \d+ of 600 images", caplog.text)


def test_small_objects_are_judged_at_the_size_that_the_training_images_call_for(tmp_path, cli):
    for split, side in (("train", 300), ("val", 2)):
        write_voc(tmp_path / split, {split: [("ant", 10, 10, 10 + side, 10 + side)]})
        Image.new("RGB", (500, 400)).save(tmp_path / split / f"{split}.jpg", comment=split)
    # Large objects get the smallest input: 0.8 of 518 pixels, to the nearest multiple of 14.
    assert "val.jpg: at an input of 420 pixels" in cli("data", "check", tmp_path).out
