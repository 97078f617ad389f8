"""Changing a dataset's classes, images and splits."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import frcnn
from frcnn.data.class_maps import read_class_map
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.editing import without_background_class
from frcnn.data.objects import make_objects
from shapes import SMALL_DENSE_MODEL, as_options


def made_of(classes, *images, name="made", splits=()):
    """Each image is a list of labels. The files do not exist."""
    samples = [
        Sample(n, Path(name, f"{n}.jpg"), Path(name), make_objects([[0, 0, 9, 9]] * len(labels), labels))
        for n, labels in enumerate(images)
    ]
    for n, split in enumerate(splits):
        samples[n] = replace(samples[n], splits=frozenset([split]))
    return Dataset(Path(name), tuple(classes), tuple(samples))


def names(dataset):
    return [image.names for image in dataset]


def split_sizes(dataset):
    return Counter(split for image in dataset for split in image.splits)


PETS = made_of(["cat", "Kitten", "dog", "bowl"], [0, 1, 3], [2], [3])


def test_a_map_renames_merges_and_drops(caplog):
    edited = frcnn.edit_dataset(PETS, class_map={"kitten": "cat", "dog": "hound", "bowl": "", "cow": "ox"})
    assert edited.classes == ("cat", "hound")
    assert names(edited) == [["cat", "cat"], ["hound"], []]
    assert "names cow" in caplog.text
    assert names(PETS)[0] == ["cat", "Kitten", "bowl"]


def test_classes_are_picked_after_the_map_and_in_the_given_order():
    edited = frcnn.edit_dataset(PETS, class_map={"cat": "dog", "dog": "cat"}, classes=["cat", "dog"])
    assert (edited.classes, [image.labels.tolist() for image in edited]) == (("cat", "dog"), [[1], [0], []])


def test_joined_datasets_say_nothing_of_each_others_classes_until_those_are_merged():
    both = made_of(["cat"], [0], name="a") + made_of(["dog", "kitten"], [1], name="b")
    assert (both.classes, names(both)) == (("cat", "dog", "kitten"), [["cat"], ["kitten"]])
    merged = frcnn.edit_dataset(both, class_map={"kitten": "cat"})
    assert [sample.verified for sample in merged.samples] == [{"cat"}, None]


def test_datasets_and_paths_join_as_paths_do(few_shapes, few_outlined):
    expected = frcnn.read_dataset(few_shapes, few_outlined)
    joined = frcnn.edit_dataset([frcnn.read_dataset(few_shapes), few_outlined])
    assert (names(joined), joined.named) == (names(expected), expected.named)


def test_a_background_class_goes_only_if_it_is_empty():
    assert without_background_class(made_of(["_background_", "cat"], [1])).classes == ("cat",)
    assert without_background_class(made_of(["background", "cat"], [0])).classes == ("background", "cat")


@given(st.integers(1, 40), st.integers(0, 9))
def test_a_sample_keeps_the_splits_shares_and_holds_every_smaller_one(count, seed):
    whole = made_of(["a"], *[[0]] * 40, splits=["train"] * 30 + ["val"] * 10)
    smaller, larger = (frcnn.edit_dataset(whole, sample=n, seed=seed) for n in (count, min(count + 3, 40)))
    assert len(smaller) == count
    assert abs(split_sizes(smaller)["val"] - count / 4) < 1
    assert set(smaller.samples) <= set(larger.samples)


@given(st.integers(1, 30), st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any))
def test_every_image_gets_one_split_of_about_its_share(count, shares):
    sizes = split_sizes(frcnn.edit_dataset(made_of(["a"], *[[0]] * count), resplit=shares))
    assert sizes.total() == count
    for name, share in zip(("train", "val", "test"), shares, strict=True):
        assert abs(sizes[name] - count * share / sum(shares)) <= (1 if share else 0)


def test_copies_stay_in_one_split_and_one_view_is_cut_by_name(few_shapes, tmp_path, caplog):
    def copies(photos):
        paths = [Path(shutil.copy(photo, tmp_path / f"{n}.png")) for n, photo in enumerate(photos)]
        return Dataset(tmp_path, (), tuple(Sample(n, path, path) for n, path in enumerate(paths)))

    photos = sorted(few_shapes.glob("train/*.png"))
    splits = [image.splits for image in frcnn.edit_dataset(copies(photos * 2), resplit=[2, 1, 1])]
    assert (splits[:8], len(set(splits))) == (splits[8:], 3)
    splits = [image.splits[0] for image in frcnn.edit_dataset(copies(photos[:1] * 12), resplit=[3, 1])]
    assert splits == ["train"] * 9 + ["val"] * 3
    assert "cut by name" in caplog.text


def test_convert_edits_the_copy(shapes, cli, tmp_path):
    (tmp_path / "map.csv").write_text("disc,round\nblock,cornered\nwedge,cornered\n")
    options = ["--class-map", tmp_path / "map.csv", "--classes", "cornered", "--sample", 20]
    result = cli(
        "data", "convert", shapes, "--to=yolo", "--out", tmp_path / "out", *options, "--resplit=80,10,10"
    )
    assert not result.status, result.err
    copy = frcnn.read_dataset(tmp_path / "out")
    assert (copy.classes, split_sizes(copy)) == (("cornered",), {"train": 16, "val": 2, "test": 2})
    before = {image.path.name: len(image.of("block", "wedge")) for image in frcnn.read_dataset(shapes)}
    assert [len(image) for image in copy] == [before[image.path.name] for image in copy]


@pytest.mark.slow
def test_training_takes_the_edits_and_no_background_class(few_shapes, cli, tmp_path):
    (tmp_path / "map.json").write_text(json.dumps({"disc": "ball", "wedge": None}))
    data = frcnn.read_dataset(few_shapes)
    frcnn.write_dataset(data.with_classes(("_background_", *data.classes)), tmp_path / "data", "coco")
    options = ["--preset=fast", "--epochs=1", *as_options(SMALL_DENSE_MODEL | {"input.long_side": 64})]
    cli("train", tmp_path / "data", "--out", tmp_path / "run", "--class-map", tmp_path / "map.json", *options)
    assert frcnn.load(tmp_path / "run").classes == ("ball", "block")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--classes=disc,star", "no class 'star'"),
        ("--sample=0", "1 image or more"),
        ("--resplit=80", "as in 80,10,10"),
        ("--resplit=80,-10,10", "as in 80,10,10"),
        ("--resplit=most", "such as 80,10,10"),
    ],
)
def test_mistakes_are_refused_in_words(option, words, few_shapes, cli, tmp_path):
    result = cli("data", "convert", few_shapes, "--to=yolo", "--out", tmp_path / "out", option)
    assert (result.status, words in " ".join(result.err.split())) == (1, True), result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("apple,orange,fruit", "over two names in the row of apple"),
        ("apple,a\napple,b", "both to 'a' and to 'b'"),
    ],
)
def test_an_ambiguous_class_map_is_refused(content, cause, tmp_path):
    (tmp_path / "map.csv").write_text(content)
    with pytest.raises(frcnn.FrcnnError, match=f"map.csv .*{cause}"):
        read_class_map(tmp_path / "map.csv")


def test_a_class_map_may_have_empty_columns_repeats_and_escapes(tmp_path):
    (tmp_path / "map.csv").write_text("apple,🍎,\n,,\napple,🍎,\nleaf,,", encoding="utf-8")
    (tmp_path / "map.json").write_text(r'{"apple": "\ud83c\udf4e", "leaf": null}')
    for name in ("map.csv", "map.json"):
        assert read_class_map(tmp_path / name) == {"apple": "🍎", "leaf": ""}
