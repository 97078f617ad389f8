"""Finding objects by words, with tiny random models whose answers transformers itself gives too."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

import frcnn
from clips import picture_of, write_clip
from frcnn.weights import zero_shot
from word_models import write_word_model

WORDS = ["red disc", "block"]
CAPTIONS = [f"a {word}" for word in WORDS]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def load(folder, **options):
    return frcnn.load(folder, **{"words": WORDS, "device": "cpu", "precision": "float32", **options})


def by_transformers(folder, image, prompts):
    """The model's raw outputs, and what its processor makes of them."""
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForZeroShotObjectDetection.from_pretrained(folder, use_kernels=False)
    with torch.no_grad():
        outputs = model(**processor(images=image, text=[prompts], return_tensors="pt"))
    sizes = [(image.height, image.width)]
    (found,) = processor.post_process_grounded_object_detection(outputs, threshold=0, target_sizes=sizes)
    found["boxes"] = found["boxes"].clamp(torch.tensor(0), torch.tensor(image.size * 2))
    return outputs, found


@pytest.mark.parametrize(("family", "size"), [("owlvit", 64), ("owlv2", 48), ("grounding-dino", 48)])
def test_boxes_and_words_are_those_of_transformers(family, size, tmp_path):
    image = noise(64, size)
    write_word_model(tmp_path, family)
    outputs, expected = by_transformers(tmp_path, image, CAPTIONS if "owl" in family else WORDS)
    logits = outputs.logits[0]
    if family == "grounding-dino":  # [CLS] red disc . block . [SEP]
        logits = torch.stack([logits[:, 1:3].amax(dim=1), logits[:, 4]], dim=1)
    scores, labels = logits.sigmoid().max(dim=1)
    if family == "owlvit":  # Platt's scaling, by hand
        scores = 0.001 + 0.999 * (1.5 + 1.5 * ((scores - 0.001) / (1 - scores)).log()).sigmoid()
    kept = batched_nms(expected["boxes"], scores, labels, 0.5)
    kept = kept[(expected["boxes"][kept, 2:] > expected["boxes"][kept, :2]).all(dim=1)]

    detector = load(tmp_path)
    kept = kept[scores[kept] >= detector.threshold]
    found = detector.detect(image)
    assert 2 < len(found) < len(detector.detect(image, 0))  # a box's other words stay under the threshold
    assert found.names == [WORDS[label] for label in labels[kept]]
    np.testing.assert_allclose(found.boxes, expected["boxes"][kept], atol=1e-3)
    np.testing.assert_allclose(found.scores, scores[kept], atol=1e-5)


def test_omdet_turbos_best_box_is_that_of_transformers(tmp_path):
    image = noise(64, 64)
    _, expected = by_transformers(write_word_model(tmp_path, "omdet-turbo"), image, WORDS)
    best = load(tmp_path).detect(image, 0)[0]
    assert (best.label, best.score) == (expected["labels"][0], pytest.approx(float(expected["scores"][0])))
    assert best.box == pytest.approx(expected["boxes"][0].tolist(), abs=1e-3)


def test_boxes_are_stretched_back_to_the_photo(word_model):
    detector = load(word_model)
    square, wide = (detector.detect(Image.new("RGB", (width, 64), "teal"), 0) for width in (64, 192))
    np.testing.assert_allclose(wide.boxes, square.boxes * [3, 1, 3, 1], atol=1e-3)


def test_thresholds_classes_and_tiles_apply(word_model):
    image = noise(128, 64)
    detector = load(word_model, words=" red disc,block, ")
    assert detector.classes == tuple(WORDS)
    everything = detector.detect(image, 0)
    middle = float(np.median(everything.scores))
    assert len(detector.detect(image, middle)) == (everything.scores >= middle).sum() < len(everything)
    assert detector.detect(image, 0, classes=["block"]).counts() == everything.of("block").counts()
    assert len(load(word_model, tile=64).detect(image, 0)) > len(everything)


def test_the_command_takes_words_for_photos_and_videos(word_model, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(zero_shot, "DEFAULT_MODEL", str(word_model))
    noise(80, 60).save(tmp_path / "photo.png")
    write_clip(tmp_path / "clip.mp4", [picture_of()] * 2)
    sources = tmp_path / "photo.png", tmp_path / "clip.mp4"
    result = cli("detect", *sources, "--words", "red disc, block", "--threshold", "0", "--json")
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert [Path(line["image"]).name for line in lines] == ["photo.png", "clip.mp4", "clip.mp4"]
    assert {one["class"] for line in lines for one in line["detections"]} == set(WORDS)
    assert "Loading weights" not in result.err


def test_mistakes_are_refused_in_words(word_model, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    for model, options, words in (
        (word_model, {"words": " , "}, "at least one word"),
        (word_model, {"words": ["cat", "Cat"]}, "only once"),
        (word_model, {"words": ["cat " * 20]}, "longer than this model can read"),
        (word_model, {"size": 320}, "has its own size"),
        (word_model, {"masks": True}, "no masks"),
        (word_model, {"words": None}, "needs --words"),
        ("builtin", {}, "cannot find objects by words"),
        (tmp_path, {}, "no zero-shot detector"),
    ):
        with pytest.raises(frcnn.FrcnnError, match=words):
            load(model, **options)
