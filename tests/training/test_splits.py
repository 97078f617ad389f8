"""What a run validates on: whole groups, the same ones as the data grows, and nothing that it has learned."""

import json
import shutil
import signal
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import frcnn
from frcnn.config.recipe import Recipe
from frcnn.data.cleaning import check_images
from frcnn.structures.provenance import Provenance
from frcnn.training.optimiser import OptimizerStep
from frcnn.training.plan.splits import choose_splits
from frcnn.training.upgrade import _split_by_earlier_rules
from frcnn.weights.model_file import read_header
from shapes import HOLDING_OUT, SMALL_FROZEN_MODEL


def scene(seed, width=128):
    """Random blotches, 96 pixels high."""
    coarse = np.random.default_rng(seed).integers(0, 256, (24, width // 4), np.uint8)
    return Image.fromarray(coarse).resize((width, 96), Image.Resampling.BICUBIC)


def photos(seeds):
    return {f"IMG_{seed:04}": scene(seed) for seed in seeds}


def clip(seed, frames, name="frame"):
    """A camera pans by a tenth of its view in each frame."""
    land = scene(seed, 128 + 12 * frames)
    return {f"{name}_{n}": land.crop((12 * n, 0, 12 * n + 128, 96)) for n in range(frames)}


def write(folder, images, label="cat"):
    folder.mkdir(parents=True, exist_ok=True)
    corners = "<xmin>11</xmin><ymin>11</ymin><xmax>50</xmax><ymax>50</ymax>"
    for stem, image in images.items():
        image.save(folder / f"{stem}.jpg")
        element = f"<object><name>{label}</name><bndbox>{corners}</bndbox></object>"
        (folder / f"{stem}.xml").write_text(f"<annotation>{element}</annotation>")
    return folder


def sides(folder, train_split=None, val_split=None, fraction=0.15, **options):
    dataset = frcnn.read_dataset(folder)
    parts = choose_splits(dataset, train_split, val_split, Recipe(held_out_fraction=fraction), **options)[:2]
    return [{sample.path.stem for sample in part.samples} for part in parts]


def train(data, out, **options):
    frcnn.train(data, out, **{"epochs": 1, "settings": SMALL_FROZEN_MODEL | HOLDING_OUT} | options)
    return {Path(path).stem for path in json.loads((out / "settings.json").read_text())["validation_images"]}


COPIES = {
    "exact": lambda image, n, copy: (f"{'abc'[copy]}{n}", image),
    "smaller": lambda image, n, copy: (f"{'abc'[copy]}{n}", image.resize((128 - 24 * copy, 96 - 18 * copy))),
    "darker": lambda image, n, copy: (f"{'abc'[copy]}{n}", ImageEnhance.Brightness(image).enhance(0.6**copy)),
    "mirrored": lambda image, n, copy: (f"{'abc'[copy]}{n}", ImageOps.mirror(image) if copy else image),
    "roboflow": lambda image, n, copy: (f"x{n}_jpg.rf.{n}f{copy}", image.rotate(50 * copy)),
}


@pytest.mark.parametrize("kind", COPIES)
def test_the_copies_of_a_photo_are_on_one_side(kind, tmp_path):
    copies = [dict(COPIES[kind](scene(n), n, copy) for copy in range(3)) for n in range(14)]
    for images in copies:
        write(tmp_path, images)
    learned, held = sides(tmp_path)
    assert 3 <= len(held) <= 13
    assert all(images.keys() <= learned or images.keys() <= held for images in copies)


@pytest.mark.parametrize("count", [2, 8])
def test_a_clip_is_on_one_side_although_its_numbers_run_on_into_the_next(count, tmp_path):
    frames = [frame for seed in range(count) for frame in clip(seed, 6).values()]
    learned, held = sides(write(tmp_path, {str(number): frame for number, frame in enumerate(frames)}))
    held_clips = {int(name) // 6 for name in held}
    assert len(held_clips) in (1, 2)
    assert held_clips.isdisjoint(int(name) // 6 for name in learned)
    assert len(learned) + len(held) == len(frames)


def test_a_single_clip_gives_its_end_after_a_gap(tmp_path):
    learned, held = sides(write(tmp_path, clip(0, 40)))
    assert held == {f"frame_{n}" for n in range(34, 40)}
    assert learned == {f"frame_{n}" for n in range(32)}


def groups_of(folder):
    from frcnn.data.groups import Groups

    return Groups(check_images(frcnn.read_dataset(folder))[0].samples).labels


def test_consecutive_names_and_a_plain_ground_make_no_group(tmp_path):
    plain = {}
    for number, (x, y, width, height) in enumerate([(9, 9, 30, 40), (60, 30, 40, 28), (80, 50, 34, 34)]):
        plain[f"part{number}"] = Image.new("L", (128, 96), 200)
        plain[f"part{number}"].paste(0, (x, y, x + width, y + height))
    assert len(set(groups_of(write(tmp_path, photos(range(30)) | plain)))) == 33


def test_hashing_finds_near_duplicates_without_comparing_all_pairs(tmp_path, monkeypatch):
    monkeypatch.setattr("frcnn.data.groups._MAX_EXHAUSTIVE", 0)
    monkeypatch.setattr("frcnn.data.groups._BUCKET", 8)
    copies = {f"copy{n}": ImageOps.mirror(scene(n)).resize((112, 84)) for n in range(10)}
    assert len(set(groups_of(write(tmp_path, photos(range(60)) | copies)))) == 60


def test_more_photos_and_other_names_change_no_side(tmp_path):
    learned, held = sides(write(tmp_path / "first", photos(range(0, 120, 2))))
    assert 5 <= len(held) <= 18
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    later_learned, later_held = sides(write(moved, photos(range(1, 60, 2))))
    assert learned < later_learned
    assert held < later_held
    write(tmp_path / "renamed", {f"{name[::-1]}": image for name, image in photos(range(0, 120, 2)).items()})
    assert {name[::-1] for name in sides(tmp_path / "renamed")[1]} == held


@pytest.mark.parametrize("first", range(0, 40, 4))
def test_a_few_photos_give_at_least_one_and_at_most_twice_their_share(first, tmp_path):
    assert len(sides(write(tmp_path, photos(range(first, first + 4))))[1]) in (1, 2)


def test_holding_out_is_announced_and_spares_the_last_image_of_a_class(tmp_path, capsys):
    write(tmp_path, photos(range(9)))
    learned, held = sides(write(tmp_path, {"dog": scene(9)}, "dog"), fraction=0.99)
    assert "dog" in learned
    assert (len(learned), len(held)) == (2, 8)
    assert "8 of the 10 images are held out" in capsys.readouterr().err


@pytest.mark.slow
def test_a_second_round_validates_on_earlier_and_new_photos_but_on_none_that_was_learned(tmp_path):
    first = train(write(tmp_path / "data", photos(range(20))), tmp_path / "first")
    write(tmp_path / "data", photos(range(20, 26)) | {"copy": ImageOps.mirror(scene(0))})
    second = train(tmp_path / "data", tmp_path / "second", weights=tmp_path / "first")
    assert second & photos(range(20)).keys() == first
    assert second & photos(range(20, 26)).keys()
    assert ("copy" in second) == ("IMG_0000" in first)


def test_a_validation_split_loses_what_the_starting_weights_learned(tmp_path):
    write(tmp_path / "train", photos(range(4)))
    write(tmp_path / "val", photos(range(4, 8)))
    start = Provenance().with_run([tmp_path / "val/IMG_0004.jpg"], [])
    assert sides(tmp_path, start=start)[1] == photos(range(5, 8)).keys()
    everything = Provenance().with_run(list(tmp_path.rglob("*.jpg")), [])
    assert sides(tmp_path, start=everything) == [photos(range(4)).keys(), set()]


def test_a_longer_clip_is_validated_only_past_what_was_learned(tmp_path):
    write(tmp_path, clip(0, 40))
    start = Provenance().with_run([tmp_path / f"frame_{n}.jpg" for n in range(37)], [])
    assert sides(tmp_path, start=start)[1] == {"frame_37", "frame_38", "frame_39"}


def test_a_few_leaks_are_taken_out_of_training(tmp_path):
    write(tmp_path / "train", photos(range(40)))
    write(tmp_path / "val", photos([50]) | {"again": scene(1).resize((96, 72))})
    write(tmp_path / "test", {"mirrored": ImageOps.mirror(scene(2))})
    assert sides(tmp_path) == [photos(set(range(40)) - {1, 2}).keys(), {"IMG_0050", "again"}]


@pytest.fixture
def dealt_frames(tmp_path):
    """A clip's frames in turn in the three splits, each of which also has photos of its own."""
    frames = list(clip(0, 9).items())
    for place, split in enumerate(("train", "val", "test")):
        write(
            tmp_path / "data" / split, dict(frames[place::3]) | photos(range(10 * place + 1, 10 * place + 5))
        )
    return tmp_path / "data"


def test_many_leaks_are_taken_out_of_validation_and_of_the_models_scores(dealt_frames, tmp_path):
    assert train(dealt_frames, tmp_path / "run") == photos(range(11, 15)).keys()
    assert frcnn.evaluate(dealt_frames / "test", frcnn.load(tmp_path / "run")).images == 4
    assert len(sides(dealt_frames, "train", "val")[1]) == 7


def test_a_validation_split_that_wholly_leaks_is_replaced(tmp_path):
    write(tmp_path / "train", {f"x{n}_jpg.rf.a": scene(n) for n in range(12)})
    write(tmp_path / "val", {f"x{n}_jpg.rf.b": scene(n).rotate(90) for n in range(4)})
    learned, held = sides(tmp_path)
    assert held
    assert learned | held == {f"x{n}_jpg.rf.a" for n in range(12)}


def test_check_names_each_image_that_leaks(dealt_frames):
    write(dealt_frames / "train", {"x_jpg.rf.a": scene(90)})
    write(dealt_frames / "val", {"x_jpg.rf.b": scene(90).rotate(90)})
    problems = [problem for problem in frcnn.check_dataset(dealt_frames) if problem.fault.name == "LEAK"]
    named = sorted(Path(problem.message.partition(",")[0]).stem for problem in problems)
    assert named == [*(f"frame_{n}" for n in (1, 2, 4, 5, 7, 8)), "x_jpg.rf.b"]


def test_a_fixed_camera_that_is_split_by_day_does_not_leak(tmp_path):
    for split, day, count in (("train", "monday", 30), ("val", "tuesday", 6)):
        frames = {f"{day}{n}": scene(0) for n in range(count)}
        for n, frame in enumerate(frames.values()):
            frame.paste(255, (3 * n, len(day) * 5, 3 * n + 12, 60))
        write(tmp_path / split, frames)
    assert [len(side) for side in sides(tmp_path)] == [30, 6]


def as_format_2(run):
    (run / "frcnn-resume/split.json").unlink()
    settings = json.loads((run / "settings.json").read_text())
    (run / "settings.json").write_text(json.dumps(settings | {"format_version": 2}))


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_stopped_run_keeps_its_split_and_its_classes(is_recorded, tmp_path, monkeypatch):
    data, run = write(tmp_path / "data", photos(range(12))), tmp_path / "run"
    # Run folders without a record held out the first 15% of this permutation.
    at_random = photos(np.random.default_rng(0).permutation(12)[:2].tolist()).keys()
    step = OptimizerStep.step
    with monkeypatch.context() as patch:
        patch.setattr(
            OptimizerStep, "step", lambda *given: (signal.raise_signal(signal.SIGINT), step(*given))[1]
        )
        is_held = np.array([name in at_random for name in photos(range(12))])
        patch.setattr("frcnn.training.plan.leaks.hold_out", lambda *_: (~is_held, is_held))
        with pytest.raises(KeyboardInterrupt):
            train(data, run)
    if not is_recorded:
        as_format_2(run)
    (data / "classes.txt").write_text("dog\ncat\n")
    train(shutil.move(data, tmp_path / "moved"), run, resume=True)
    assert frcnn.load(run).classes == ("cat",)
    files = sorted((tmp_path / "moved").glob("*.jpg"))
    held = [path for path in files if path.stem in at_random]
    known = msgspec.structs.replace(read_header(run).provenance, fingerprints=b"")
    assert known == Provenance().with_run([p for p in files if p not in held], held)


def test_a_run_of_an_earlier_release_goes_on_with_labels_that_now_read_differently(
    tmp_path, monkeypatch, caplog
):
    data, run = write(tmp_path / "data", photos(range(12))), tmp_path / "run"
    step = OptimizerStep.step
    with monkeypatch.context() as patch:
        patch.setattr(
            OptimizerStep, "step", lambda *given: (signal.raise_signal(signal.SIGINT), step(*given))[1]
        )
        with pytest.raises(KeyboardInterrupt):
            train(data, run)
    listing = run / "frcnn-resume/data.json"
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {"IMG_0001.jpg": "as it was read then"}))
    with pytest.raises(frcnn.FrcnnError, match="or its labels changed"):
        train(data, run, resume=True)
    as_format_2(run)
    train(data, run, resume=True)
    assert "the labels of IMG_0001.jpg read differently" in caplog.text


@pytest.mark.parametrize("target", ["coco", "voc", "cvat"])
def test_a_run_without_a_record_still_leaves_out_what_a_conversion_marked_as_unlabelled(target, tmp_path):
    write(tmp_path / "in", photos(range(5)))
    for seed in range(2, 5):
        (tmp_path / f"in/IMG_{seed:04}.xml").unlink()
    frcnn.write_dataset(tmp_path / "in", tmp_path / "out", target)
    for seed in range(2, 5) if target == "voc" else ():  # as they were then written
        (tmp_path / f"out/Annotations/IMG_{seed:04}.xml").write_text(
            "<annotation><labelled>0</labelled></annotation>"
        )
    dataset = frcnn.read_dataset(tmp_path / "out")
    split = _split_by_earlier_rules(dataset, {"recipe": {}, "train_split": None, "val_split": "none"})
    assert {Path(name).stem for name in split.train} == photos(range(2)).keys()


def test_photos_that_were_learned_are_known_once_resized_and_new_ones_are_scored(tmp_path, cli):
    train(write(tmp_path / "first", photos(range(10))), tmp_path / "run", val_split="none")
    smaller = {name: image.resize((96, 72)) for name, image in photos(range(10)).items()}
    namesake = {"IMG_0003": scene(99)}
    second = write(tmp_path / "second", smaller | photos(range(10, 16)) | namesake)
    done = cli("evaluate", second, "--model", tmp_path / "run", "--json")
    assert json.loads(done.out)["images"] == 6 + 1
    _, val = sides(second, fraction=0.5, start=read_header(tmp_path / "run").provenance)
    assert val
    assert set(val).isdisjoint(smaller.keys() - namesake.keys())
