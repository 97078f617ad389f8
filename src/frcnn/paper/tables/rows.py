"""The rows of the paper's tables: what each trains, what it tests, and what the paper found."""

from dataclasses import dataclass, field

from frcnn.config.changes import Changes
from frcnn.config.spec import ModelSpec
from frcnn.paper.presets import five_scales, proposing
from frcnn.paper.proposers import EDGE_BOXES, SELECTIVE_SEARCH

TABLES = ("base", "II", "III", "V", "VIII", "IX", "X", "recall", "schemes", "noise", "lineage")


@dataclass(frozen=True)
class Training:
    """A detector, named for its run's folder."""

    name: str
    changes: Changes = field(default_factory=dict)
    proposals: str = ""
    """The classical method whose proposals it learns from, if any."""
    seed: int = 0
    epoch_factor: int = 1
    """It learns for so many times the study's epochs."""


@dataclass(frozen=True)
class Row:
    label: str
    published: float | None
    """mAP on VOC 2007 test, in percent."""
    detector: Training
    proposer: Training | None = None
    """Another detector, whose RPN gives the proposals at test time."""
    changes: Changes = field(default_factory=dict)
    """To that RPN."""


BASE = Training("base")
UNSHARED = Training("unshared", {"scheme": "unshared"})
RIVAL = Training("rival")
"""Stands for a stronger model, which is given and not trained."""


def tables_for(spec: ModelSpec) -> dict[str, tuple[str, list[Row]]]:
    """Each table's title and rows, by its number. `base` is the preset as it is."""
    sizes = spec.two_stage.anchors.sizes
    small, middle = (tuple((level[index],) for level in sizes) for index in (0, len(sizes[0]) // 2))
    fast = {"scheme": "joint", "head.rpn.post_nms_top_k": 2000, "head.rpn.post_nms_top_k_train": 2000}
    searched, edged = (Training(method, fast, method) for method in (SELECTIVE_SEARCH, EDGE_BOXES))
    windows = {"head.proposals.method": "windows"}

    def ablation(label: str, count: int, published: float, changes: Changes | None = None) -> Row:
        rpn = {**proposing(count), **(changes or {})}
        return Row(f"Selective Search; RPN{label}, {count:,}", published, searched, UNSHARED, rpn)

    def anchors(name: str, label: str, published: float, **changes: object) -> Row:
        return Row(
            label, published, Training(name, {f"head.anchors.{key}": value for key, value in changes.items()})
        )

    def weighted(weight: float, published: float) -> Row:
        loss = {"kind": "smooth_l1", "per": "position", "beta": 1, "weight": weight}
        return Row(f"λ = {weight:g}", published, Training(f"lambda-{weight:g}", {"head.rpn.box_loss": loss}))

    def scheme(name: str) -> Training:
        return Training(name, {"scheme": name})

    return {
        "base": ("The preset as it is (the paper: VGG-16)", [Row("Faster R-CNN", 69.9, BASE)]),
        "II": (
            "Proposals in training; at test time (the paper: ZF)",
            [
                Row("Selective Search; the same, 2,000", 58.7, searched),
                Row("EdgeBoxes; the same, 2,000", 58.6, edged),
                Row("RPN, shared; the same", 59.9, scheme("alternating")),
                Row("RPN, unshared; the same", 58.7, UNSHARED),
                *(ablation("", *row) for row in ((100, 55.1), (300, 56.8), (1000, 56.3))),
                ablation(" without NMS", 6000, 55.2, {"head.rpn.nms_iou": 1, "head.rpn.pre_nms_top_k": 6000}),
                *(
                    ablation(" without scores", count, published, {"head.ablation.use_scores": False})
                    for count, published in ((100, 44.6), (300, 51.4), (1000, 55.8))
                ),
                *(
                    ablation(" without box regression", count, published, {"head.ablation.use_deltas": False})
                    for count, published in ((300, 52.1), (1000, 51.3))
                ),
                Row("Selective Search; a stronger network's RPN, 300", 59.2, searched, RIVAL, proposing(300)),
            ],
        ),
        "III": (
            "The first rows of Table II again (the paper: VGG-16)",
            [
                Row("Selective Search, 2,000", 66.9, searched),
                Row("RPN, unshared", 68.5, UNSHARED),
                Row("RPN, shared", 69.9, scheme("alternating")),
            ],
        ),
        "VIII": (
            "Anchors (the paper: VGG-16)",
            [
                anchors("anchor-small", "The smallest scale, square", 65.8, sizes=small, ratios=[1]),
                anchors("anchor-middle", "The middle scale, square", 66.7, sizes=middle, ratios=[1]),
                anchors("anchors-small", "The smallest scale, all ratios", 68.8, sizes=small),
                anchors("anchors-middle", "The middle scale, all ratios", 67.9, sizes=middle),
                anchors("anchors-square", "All scales, square", 69.8, ratios=[1]),
                Row("All scales and ratios", 69.9, BASE),
            ],
        ),
        "IX": (
            "The weight of the RPN's box loss (the paper: VGG-16)",
            [weighted(*row) for row in ((0.1, 67.2), (1, 68.9), (10, 69.9), (100, 69.1))],
        ),
        "X": (
            "Two stages against one (the paper: ZF)",
            [
                Row("Two stages, unshared", 58.7, UNSHARED),
                Row("One stage, on dense windows", 53.8, Training("windows", windows)),
                Row(
                    "One stage, on dense windows at five image scales",
                    53.9,
                    Training(
                        "windows-five-scales", {**windows, "head.pooler.image_scales": five_scales(600)}
                    ),
                ),
            ],
        ),
        "schemes": (
            "The three ways to train (the paper: VGG-16, and only the first)",
            [
                Row("Four-step alternating", 69.9, scheme("alternating")),
                Row("Approximate joint", None, scheme("joint")),
                Row(
                    "Approximate joint, RoIAlign",
                    None,
                    Training("joint-align", {"scheme": "joint", "head.pooler.kind": "align"}),
                ),
                Row("Full joint, RoIAlign", None, scheme("full-joint")),
            ],
        ),
        "noise": (
            "The preset again with other seeds, which shows how large a difference is noise",
            [
                Row(f"Seed {seed}", None, Training(f"seed-{seed}", seed=seed) if seed else BASE)
                for seed in range(3)
            ],
        ),
    }


TIMES = {
    "VGG-16, Selective Search": (146, 1510, 174, 1830),
    "VGG-16, RPN": (141, 10, 47, 198),
    "ZF, RPN": (31, 3, 25, 59),
}
"""Table V: milliseconds on a K40 for the convolutions, the proposals, the regions, and in all."""
