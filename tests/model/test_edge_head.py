import math

import numpy as np
import pytest
import torch
from torchvision.ops import roi_align

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import PRESETS
from frcnn.config.recipe import Augmentation, Caching
from frcnn.config.two_stage_spec import EdgeHeadSpec
from frcnn.data.cleaning import clean
from frcnn.inference.backend import Selection
from frcnn.model.batch import Batch
from frcnn.model.boxes import decode, iou
from frcnn.model.head import FeatureMaps
from frcnn.model.network import Network
from frcnn.model.pooler import Rois
from frcnn.model.runtime import Runtime
from frcnn.model.two_stage.edge_head import EdgeHead, Edges, crop_pixels
from frcnn.structures.boxes import Size
from frcnn.training.budget import Budget
from frcnn.training.data.cache import FeatureCache
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.data.warming import CacheWarmer
from frcnn.utils.errors import ModelError
from frcnn.weights.model_file import load_model, save_model
from networks import noise
from shapes import SMALL_FROZEN_MODEL, draw_shapes

# Its four bins lie at -0.75, -0.25, 0.25 and 0.75 of a side from the centre.
COARSE = EdgeHeadSpec(enabled=True, bins=4, context=2, channels=2)
REFERENCE = torch.tensor([[100.0, 10, 200, 30]])


def test_edges_lie_at_the_means_of_their_distributions_and_doubt_lowers_the_quality():
    probabilities = torch.tensor([[[0.5, 0.5, 0, 0], [0, 1, 0, 0], [0, 0, 0.25, 0.75], [0, 0, 0, 1]]])
    boxes, quality = EdgeHead(COARSE, 1, 7).edges(probabilities.log(), REFERENCE)
    assert boxes.tolist() == [pytest.approx([150 - 50, 20 - 5, 150 + 62.5, 20 + 15])]
    assert quality.item() == pytest.approx(math.exp(-3 * (0.25 + 0.25 * 0.375 + 0.75 * 0.125)))


def test_the_two_bins_beside_a_true_edge_share_it_and_an_edge_out_of_reach_goes_to_the_last():
    true = torch.tensor([[100.0, 15, 212.5, 90]])
    (wanted,) = EdgeHead(COARSE, 1, 7).target_distributions(true, REFERENCE)
    assert wanted.tolist() == [[0.5, 0.5, 0, 0], [0, 1, 0, 0], [0, 0, 0.25, 0.75], [0, 0, 0, 1]]


@pytest.mark.parametrize("seed", range(3))
def test_crops_inside_the_images_agree_with_torchvision(seed):
    torch.manual_seed(seed)
    batch = Batch.of_pixels(torch.randint(256, (3, 40, 60, 3), dtype=torch.uint8))
    boxes = (1 + 38 * torch.rand(20, 2, 2)).sort(dim=1).values.flatten(1)
    images = torch.randint(3, (20,))
    planes, rows = batch.pixels.permute(0, 3, 1, 2).float(), torch.cat([images[:, None], boxes], dim=1)
    torch.testing.assert_close(
        crop_pixels(batch.pixels, batch.limits, Rois(boxes, images), 8),
        roi_align(planes, rows, 8, sampling_ratio=1, aligned=True),
        atol=0.01,
        rtol=0,
    )


def test_a_crop_sees_neither_the_padding_nor_another_image():
    pixels = torch.zeros(3, 30, 30, 3, dtype=torch.uint8)
    pixels[1, :20, :10] = 200
    rois = Rois(torch.tensor([[-50.0, -50, 80, 80]]), torch.tensor([1]))
    crops = crop_pixels(pixels, Batch([Size(30, 30), Size(10, 20), Size(30, 30)]).limits, rois, 16)
    torch.testing.assert_close(crops, torch.full_like(crops, 200), atol=0.01, rtol=0)


def test_it_learns_from_the_pixels_alone_to_tighten_loose_boxes():
    def loose_boxes(rng):
        drawn = [draw_shapes(rng) for _ in range(12)]
        wide = [(np.array(image), objects) for image, objects in drawn if image.width > image.height]
        true = Rois.of([torch.tensor(objects).view(-1, 5)[:, 1:].float() for _, objects in wide])
        batch = Batch.of_pixels(torch.from_numpy(np.stack([pixels for pixels, _ in wide])))
        maps = FeatureMaps(batch, [], [torch.zeros(len(batch), 1, 15, 20)])
        return maps, Rois(decode(0.08 * torch.randn(true.boxes.shape), true.boxes), true.images), true.boxes

    torch.manual_seed(0)
    head, rng = EdgeHead(EdgeHeadSpec(enabled=True, channels=8), 1, 8), np.random.default_rng(0)
    optimiser, generator = torch.optim.Adam(head.parameters(), 0.01), torch.Generator().manual_seed(0)
    for _ in range(80):
        optimiser.zero_grad()
        maps, loose, true = loose_boxes(rng)
        head.losses(maps, loose, true, torch.ones(len(true), dtype=torch.bool), generator)[
            "head_edges"
        ].backward()
        optimiser.step()
    maps, loose, true = loose_boxes(rng)
    assert iou(loose.boxes, true).mean() < 0.85
    assert iou(head.edges(head(maps, loose), loose.boxes).boxes, true).mean() > 0.9


@pytest.mark.parametrize("weight", [0, 0.4])
def test_a_score_is_its_geometric_mean_with_the_quality(weight, monkeypatch):
    def best_score(changes):
        torch.manual_seed(0)
        network = Network(with_changes(PRESETS["dinov2-small"], SMALL_FROZEN_MODEL | changes).model, "a")
        torch.manual_seed(1)
        return network.predict(noise(64, 64), Selection(0))[0].scores.max().item()

    monkeypatch.setattr(EdgeHead, "edges", lambda _, __, boxes: Edges(boxes, torch.full((len(boxes),), 0.7)))
    plain = best_score({"head.edge_head.enabled": False})
    expected = plain ** (1 - weight) * 0.7**weight
    assert best_score({"head.edge_head.quality_weight": weight}) == pytest.approx(expected)


@pytest.mark.parametrize("voting_iou", [1, 0.5])
def test_rois_that_cannot_reach_the_threshold_are_spared_and_no_result_changes(voting_iou):
    torch.manual_seed(0)
    changes = SMALL_FROZEN_MODEL | {"head.voting_iou": voting_iou}
    network, batch = Network(with_changes(PRESETS["dinov2-small"], changes).model, "a"), noise(64, 64)
    torch.nn.init.normal_(network.head.box_head.classifier.weight, std=3)
    counts = []
    network.head.edge_head.register_forward_hook(lambda *given: counts.append(len(given[-1])))
    (everything,) = network.predict(batch, Selection(0))
    (best,) = network.predict(batch, Selection(everything.scores[2:4].mean().item()))
    torch.testing.assert_close((best.boxes, best.scores), (everything.boxes[:3], everything.scores[:3]))
    assert (counts[1] < counts[0]) == (voting_iou == 1)


def test_a_stored_model_can_do_without_its_edge_head_but_cannot_gain_one(tmp_path):
    spec = with_changes(PRESETS["dinov2-small"], SMALL_FROZEN_MODEL).model
    save_model(Network(spec, "a"), path := tmp_path / "model.safetensors")
    plain = load_model(path, {"head.edge_head.enabled": False})
    assert plain.head.edge_head is None
    save_model(plain, path)
    with pytest.raises(ModelError, match="only training can do"):
        load_model(path, {"head.edge_head.enabled": True})


@pytest.mark.parametrize("is_flipped", [False, True])
def test_cached_pixels_still_show_the_objects_where_their_boxes_are(is_flipped, few_shapes, tmp_path):
    dataset, runtime = frcnn.read_dataset(few_shapes / "train"), Runtime.choose("cpu", "float32")
    network = Network(with_changes(PRESETS["dinov2-small"], SMALL_FROZEN_MODEL).model, dataset.classes)
    views = Views(
        dict(enumerate(clean(dataset)[0].samples)), dataset.classes, network.spec.input, Augmentation()
    )
    cached = CachedViews(views, FeatureCache(Caching(memory_gb=0), tmp_path), network, runtime)
    CacheWarmer(cached, Loader(views, network, runtime)).cache(list(views.samples), 0, Budget(), "Features")
    (batch,) = Loader(cached, network, runtime).batches([[ViewKey(n, 0, is_flipped) for n in views.samples]])
    true = Rois.of([target.objects.boxes for target in batch.targets])
    centres = crop_pixels(batch.pixels, batch.limits, true, 1)
    assert batch.features and len(centres) > 5
    assert centres.min() >= 130  # the darkest of any shape, where the background is under 70
