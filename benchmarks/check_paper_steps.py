"""Train the `vgg16` preset beside an independent Faster R-CNN, from the same weights, images and samples.

python benchmarks/check_paper_steps.py ORACLE VOC2007 [--steps 20] [--side 160] [--control]

ORACLE is a checkout of chenyuntc/simple-faster-rcnn-pytorch, whose code this runs, and which needs `six`.
docs/paper.md explains each change that is made to either side.
"""

import argparse
import gc
import sys
import warnings
from dataclasses import replace
from tempfile import TemporaryFile
from typing import NamedTuple
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from PIL import Image

import frcnn
from frcnn.config.changes import with_changes
from frcnn.model import matcher
from frcnn.model.batch import Batch, Target
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.model.two_stage.proposals import as_proposals
from frcnn.model.two_stage.rpn_losses import match_anchors
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.structures.instances import Instances
from frcnn.training.optimiser import OptimizerStep
from frcnn.weights.hub import fetch
from frcnn.weights.pretrained import load_pretrained

YX = [1, 0, 3, 2]  # the oracle's boxes and deltas have y first
ANCHOR_SCALES = [2, 4, 8]  # in cells; a quarter of the paper's, like the images
AS_THE_ORACLE = {
    "head.anchors": {"sizes": [[16 * scale for scale in ANCHOR_SCALES]], "rounding": "none"},
    "head.rpn.box_loss": {"kind": "smooth_l1", "beta": 1 / 9, "per": "sample", "weight": 1},
    "head.roi_sampler.matcher.min_negative_iou": 0,
    "head.box_head.dropout": 0,
}
LOSSES = {
    "rpn_box": "rpn_loc_loss",
    "rpn_score": "rpn_cls_loss",
    "head_box": "roi_loc_loss",
    "head_class": "roi_cls_loss",
}


class Step(NamedTuple):
    """What the oracle did in one step, with x first."""

    anchors: torch.Tensor
    anchor_labels: torch.Tensor
    proposals: torch.Tensor
    sampled_rois: torch.Tensor
    losses: dict[str, float]
    samples: dict[str, tuple]
    """What its two samplers gave, as they gave it."""


def batches(voc, count, side):
    """Sides are multiples of 16, at which pooling gives the same whether it rounds up or down."""
    data = frcnn.read_dataset(voc).split("train")
    for image in frcnn.edit_dataset(data, sample=count):
        size = np.array([image.width, image.height])
        resized = 16 * (size * side / size.min() / 16).round().astype(int)
        pixels = np.array(Image.open(image.path).convert("RGB").resize(tuple(resized)))
        objects = image[~image.ignored]
        boxes = torch.tensor(objects.boxes * np.tile(resized / size, 2), dtype=torch.float32)
        target = Target(Instances(boxes, torch.ones(len(boxes)), torch.tensor(objects.labels)), boxes[:0])
        yield replace(Batch.of_pixels(torch.from_numpy(pixels)[None]), targets=[target])


def first_network(preset):
    torch.manual_seed(0)
    network = Network(preset.model, [str(label) for label in range(20)])
    load_pretrained(network, fetch(preset.model.backbone.weights))
    network.set_trainable_stages(preset.recipe.trained_stages)
    return network


def in_oracles_layout(network):
    """Our weights, in the order and the shapes of the oracle's."""
    rpn = network.head.proposal_source
    head = network.head.box_head

    def reordered(layer, order):
        return [
            weight.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1) for weight in layer.parameters()
        ]

    yield from network.backbone.parameters()
    yield from rpn.convolutions.parameters()
    yield from reordered(rpn.objectness, [1, 0])
    yield from reordered(rpn.regressor, YX)
    yield head.grid.weight.unflatten(1, (7, 7, -1)).permute(0, 3, 1, 2).flatten(1)
    yield head.grid.bias
    yield from head.hidden.parameters()
    yield from reordered(head.regressor, YX)
    yield from head.classifier.parameters()


def oracles_trainer(folder):
    sys.path.insert(0, folder)
    sys.modules.update(dict.fromkeys(["visdom", "skimage", "torchnet", "torchnet.meter"], MagicMock()))
    torch.Tensor.cuda = lambda tensor: tensor
    from model import FasterRCNNVGG16
    from trainer import FasterRCNNTrainer
    from utils.config import opt

    opt.load_path = "ours"  # so that it downloads no weights
    with warnings.catch_warnings(action="ignore"):
        trainer = FasterRCNNTrainer(FasterRCNNVGG16(anchor_scales=ANCHOR_SCALES))
    for group in trainer.optimizer.param_groups:
        group["weight_decay"] = opt.weight_decay
    to_last_pixel = torch.tensor([0, 0, 0, 1, 1])
    trainer.faster_rcnn.head.roi.register_forward_pre_hook(
        lambda _, given: (given[0], given[1] - to_last_pixel)
    )
    return trainer


def run_oracle(folder, preset, images, weights_file, replayed=()):
    """Its steps. Its last weights go to a file, since each side needs 2 GB of memory.

    Given earlier steps, it takes their samples, and its convolutions add their terms in another order.
    """
    network = first_network(preset)
    trainer = oracles_trainer(folder)
    with torch.no_grad():
        for theirs, ours in zip(trainer.faster_rcnn.parameters(), in_oracles_layout(network), strict=True):
            theirs.copy_(ours)
    mean, std = network.backbone.pixel_mean, network.backbone.pixel_std
    del network
    if replayed:
        trainer.faster_rcnn.extractor.register_forward_pre_hook(lambda _, given: given[0].contiguous())
    seen = {}

    def watch(name):
        creator = getattr(trainer, name)

        def watched(*arguments):
            seen[name] = arguments, replayed[len(steps)].samples[name] if replayed else creator(*arguments)
            return seen[name][1]

        setattr(trainer, name, watched)

    watch("anchor_target_creator")
    watch("proposal_target_creator")
    np.random.seed(0)  # noqa: NPY002, since the oracle draws from that generator
    steps = []
    for batch in images:
        pixels = (batch.pixels - mean) / std
        objects = batch.targets[0].objects
        losses = trainer.train_step(
            pixels.permute(0, 3, 1, 2), objects.boxes[None, :, YX], objects.labels[None], 1
        )
        (_, anchors, _), (_, labels) = seen["anchor_target_creator"]
        (proposals, *_), (rois, *_) = seen["proposal_target_creator"]
        anchors, proposals, rois = (torch.tensor(boxes[:, YX]) for boxes in (anchors, proposals, rois))
        values = {ours: getattr(losses, theirs).item() for ours, theirs in LOSSES.items()}
        samples = {name: given for name, (_, given) in seen.items()}
        steps.append(Step(anchors, torch.tensor(labels), proposals, rois, values, samples))
    torch.save(trainer.faster_rcnn.state_dict(), weights_file)
    return steps


def are_among(boxes, others, tolerance):
    return (boxes[:, None] - others).abs().amax(dim=2).amin(dim=1) <= tolerance


def our_step(network, optimiser, batch, step):
    """Our matchers and samplers do their own work, with random numbers that favour what the oracle drew."""
    rpn = network.head.proposal_source
    select = rpn.select_for_training
    figures = {}

    def oracles_proposals(outputs, limits):
        """Rounding can swap two nearly equal scores in NMS, so ours are compared, and then replaced."""
        (ours,) = select(outputs, limits)
        (matches,) = match_anchors(outputs.anchors, batch, rpn.spec)
        is_negative = step.anchor_labels == 0
        figures["anchors"] = (outputs.anchors - step.anchors).abs().max().item()
        differ = ((matches >= 0) != (step.anchor_labels == 1)) | (
            is_negative & (matches != matcher.BACKGROUND)
        )
        figures["labels"] = differ.sum().item()
        figures["proposals"] = (~are_among(step.proposals, ours.boxes, 0.01)).sum().item()
        return [as_proposals(step.proposals, torch.ones(len(step.proposals)))]

    def drawing(is_drawn):
        return lambda matches, spec, _: matcher.sample(matches, spec, (~is_drawn).float().view_as(matches))

    candidates = torch.cat([step.proposals, batch.targets[0].objects.boxes])
    with (
        patch.object(rpn, "select_for_training", oracles_proposals),
        patch("frcnn.model.two_stage.rpn_losses.sample", drawing(step.anchor_labels >= 0)),
        patch(
            "frcnn.model.two_stage.roi_sampler.sample", drawing(are_among(candidates, step.sampled_rois, 0))
        ),
    ):
        losses = optimiser.step(network.losses(batch, torch.Generator()), progress=0)
    return figures, losses


def loss_errors(losses, step):
    return " ".join(f"{abs(losses[name] / loss - 1):.0e}" for name, loss in step.losses.items())


def run_ours(preset, images, steps):
    network = first_network(preset)
    optimiser = OptimizerStep(network, preset.recipe, Runtime.choose("cpu", "float32"))
    for number, (batch, step) in enumerate(zip(images, steps, strict=True), 1):
        figures, losses = our_step(network, optimiser, batch, step)
        print(
            f"{number:2}: errors {loss_errors(losses, step)}; anchors off by {figures['anchors']:.0e}; "
            f"{figures['labels']} of their labels and {figures['proposals']} proposals differ"
        )
    return in_oracles_layout(network.requires_grad_(False))


def run_control(folder, preset, images, steps):
    """How far rounding alone takes two runs apart."""
    with TemporaryFile() as weights_file:
        again = run_oracle(folder, preset, images, weights_file, steps)
        for number, (other, step) in enumerate(zip(again, steps, strict=True), 1):
            missing = (~are_among(step.proposals, other.proposals, 0.01)).sum()
            print(f"{number:2}: errors {loss_errors(other.losses, step)}; {missing} proposals differ")
        gc.collect()
        weights_file.seek(0)
        return torch.load(weights_file).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("oracle")
    parser.add_argument("voc")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--side", type=int, default=160, help="the images' short side")
    parser.add_argument("--control", action="store_true", help="compare the oracle with itself, not with us")
    options = parser.parse_args()
    preset = with_changes(PAPER_PRESETS["vgg16"], AS_THE_ORACLE)
    images = list(batches(options.voc, options.steps, options.side))
    with TemporaryFile() as weights_file:
        steps = run_oracle(options.oracle, preset, images, weights_file)
        gc.collect()
        print(f"The relative errors are those of {', '.join(LOSSES)}.")
        weights = (
            run_control(options.oracle, preset, images, steps)
            if options.control
            else run_ours(preset, images, steps)
        )
        gc.collect()
        weights_file.seek(0)
        pairs = zip(torch.load(weights_file).items(), weights, strict=True)
        errors = {name: ((ours - theirs).norm() / theirs.norm()).item() for (name, theirs), ours in pairs}
    print("The largest relative errors of the weights:")
    for name in sorted(errors, key=errors.get, reverse=True)[:8]:
        print(f"  {name} {errors[name]:.0e}")


if __name__ == "__main__":
    main()
