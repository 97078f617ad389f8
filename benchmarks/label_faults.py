"""Plant faults in a dataset's labels, and measure how many of them a review finds and what mending gains.

    python benchmarks/label_faults.py DATA --out DIR

The stage `review` cross-validates on the faulty copy and ranks its suspects, beside cleanlab if that is
installed. The stage `train` trains on the clean, the faulty and the mended copy, and scores each model on the
test split's original labels. Whatever is finished in DIR is used again.
"""

import argparse
import json
import pickle
import time
import zlib
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import frcnn
from frcnn.api.review import mend_dataset
from frcnn.data.cleaning import clean
from frcnn.data.objects import by_image, is_ordinary, make_objects
from frcnn.labelling.cross_validation import held_out_detections
from frcnn.labelling.ranking import rank_suspects
from frcnn.labelling.suspects import Kind
from frcnn.labelling.table import HEADER, undecided_row
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import clip, iou, sides
from frcnn.structures.instances import Instances
from frcnn.training.budget import Budget

SUSPECTS_PER_FAULT = 2
RIGHT_KINDS = {
    "removed": Kind.MISSING,
    "renamed": Kind.WRONG_CLASS,
    "shifted": Kind.LOOSE,
    "added": Kind.SPURIOUS,
}
# cleanlab's own thresholds expect scores near 1, which briefly trained heads seldom give.
CLEANLAB_THRESHOLDS = [(high, low) for high in (0.95, 0.7, 0.5, 0.3) for low in (0.5, 0.3, 0.1)]
FAULTS = tuple(RIGHT_KINDS)
SHIFTED_IOU = (0.3, 0.6)


@dataclass(frozen=True, eq=False)
class Fault:
    kind: str
    image: Path
    box: np.ndarray
    """Where the faulty label is, or where the removed one was."""
    true_box: np.ndarray

    def is_meant_by(self, box, is_label):
        """Whether a suspect is the faulty label itself, or a detection of the object that lost its label."""
        if is_label:
            return self.kind != "removed" and np.allclose(box, self.box)
        return self.kind in ("removed", "shifted") and iou(np.array([box]), self.true_box[None]).item() >= 0.5


def plant(dataset, fraction, seed):
    """A copy in which this fraction of the boxes are faulty, a quarter in each way, and the faults."""
    rng, everything = np.random.default_rng(seed), dataset.all_objects()
    ordinary = np.flatnonzero(is_ordinary(everything))
    chosen = rng.choice(ordinary, round(fraction * len(ordinary)), replace=False)
    kept, added, faults = np.ones(len(everything), bool), [], []
    for turn, index in enumerate(chosen):
        kind, image = FAULTS[turn % len(FAULTS)], int(everything["image"][index])
        sample, box, label = dataset.samples[image], everything["box"][index], everything["label"][index]
        kept[index] = kind == "added"
        if kind == "renamed":
            label = (label + rng.integers(1, len(dataset.classes))) % len(dataset.classes)
        elif kind == "shifted":
            box = shifted(box, sample.size, rng)
        elif kind == "added":
            box = elsewhere(box, sample, rng)
        if kind != "removed":
            added.append(make_objects([box], [label], image=image))
        faults.append(Fault(kind, sample.path, box, everything["box"][index]))
    objects = np.concatenate([everything[kept], *added])
    dealt = by_image(objects, objects["image"], len(dataset))
    return dataset.with_samples(
        replace(s, objects=own) for s, own in zip(dataset.samples, dealt, strict=True)
    ), faults


def shifted(box, size, rng):
    """The box moved in a random direction, until its IoU with the true one lies in `SHIFTED_IOU`."""
    while True:
        moved = clip(box + np.tile(rng.uniform(-0.6, 0.6, 2) * sides(box), 2), size)
        if SHIFTED_IOU[0] <= iou(moved[None], box[None]).item() <= SHIFTED_IOU[1]:
            return moved


def elsewhere(box, sample, rng):
    """A box of the same size at a random place, where it has an IoU under 0.3 with every label if it can."""
    corners = rng.uniform(0, 1, (100, 2)) * (np.array(sample.size) - sides(box))
    places = np.hstack([corners, corners + sides(box)])
    return places[iou(places, sample.objects["box"]).max(axis=1).clip(0.3).argmin()]


def found_by(pointers, faults):
    """For each fault that is among the first (image, box, is_label) pointers, the rank of its first one."""
    ranks = {}
    for rank, (image, box, is_label) in enumerate(pointers[: SUSPECTS_PER_FAULT * len(faults)]):
        meant = (f for f in faults if f.image == image and f not in ranks and f.is_meant_by(box, is_label))
        if fault := next(meant, None):
            ranks[fault] = rank
    return ranks


def pointers_of(suspects):
    return [(suspect.image, suspect.box, suspect.kind != Kind.MISSING) for suspect in suspects]


def cleanlab_rankings(dataset, found):
    """cleanlab's boxes, worst first, for each pair of thresholds. A label counts once, by its worse score."""
    from cleanlab.object_detection import rank

    labels = [{"bboxes": s.objects["box"], "labels": s.objects["label"]} for s in found]
    predictions = []
    for detections in found.values():
        rows = np.column_stack([detections.boxes, detections.scores]).astype(float)
        likely = detections.scores >= min(map(min, CLEANLAB_THRESHOLDS))  # it looks at no others
        predictions.append([rows[likely & (detections.labels == c)] for c in range(len(dataset.classes))])
    shared = {"auxiliary_inputs": rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, predictions)}
    for high, low in CLEANLAB_THRESHOLDS:
        overlooked = rank.compute_overlooked_box_scores(high_probability_threshold=high, **shared)
        swapped = rank.compute_swap_box_scores(high_probability_threshold=high, **shared)
        misplaced = rank.compute_badloc_box_scores(low_probability_threshold=low, **shared)
        scored = []
        for sample, predicted, *scores in zip(
            found, predictions, overlooked, swapped, misplaced, strict=True
        ):
            boxes = [*np.concatenate(predicted)[:, :4], *sample.objects["box"]]
            qualities = [*scores[0], *np.minimum(scores[1], scores[2])]
            scored += [
                (quality, (sample.path, box, index >= len(scores[0])))
                for index, (box, quality) in enumerate(zip(boxes, qualities, strict=True))
                if quality < 1
            ]
        yield (high, low), [pointer for _, pointer in sorted(scored, key=lambda pair: pair[0])]


def print_recall(name, ranks, faults):
    by_kind = [np.mean([fault in ranks for fault in faults if fault.kind == kind]) for kind in FAULTS]
    print(
        f"| {name} | {len(ranks) / len(faults):.1%} |", *(f"{recall:.0%} |" for recall in by_kind), flush=True
    )


def held_out(faulty, options):
    """The held-out detections of the faulty copy, which are stored for the next call."""
    path = options.out / f"detections-{options.seed}-{options.fraction}-{options.minutes}.pickle"
    if not path.exists():
        settings = {"cache.folder": str(options.out / "features"), **options.size}
        budget, started = Budget.of(minutes=options.minutes), time.monotonic()
        found = held_out_detections(
            faulty.shuffled(0), settings, budget, Runtime.choose("auto", "auto"), options.out
        )
        print(f"Cross-validation took {time.monotonic() - started:.0f} seconds.")
        path.write_bytes(pickle.dumps({s.path: (d.boxes, d.scores, d.labels) for s, d in found.items()}))
    stored = pickle.loads(path.read_bytes())
    return {sample: Instances(*stored[sample.path]) for sample in faulty.samples if sample.path in stored}


def review(faulty, faults, options):
    """Print the recalls, and return the copy as mended by someone who accepts just the right proposals."""
    found = held_out(faulty, options)
    suspects = rank_suspects(faulty, found)
    ranks = found_by(pointers_of(suspects), faults)
    print(f"{len(faults)} faults in {len(faulty)} images, of which {len(found)} have held-out detections.\n")
    print("| Ranking | Found |", *(f"{kind.capitalize()} |" for kind in FAULTS))
    print_recall("frcnn", ranks, faults)
    right = {fault: rank for fault, rank in ranks.items() if suspects[rank].kind == RIGHT_KINDS[fault.kind]}
    print_recall("frcnn, with the right kind of mend", right, faults)
    if find_spec("cleanlab"):
        peer = {limits: found_by(pointers, faults) for limits, pointers in cleanlab_rankings(faulty, found)}
        best = max(peer, key=lambda limits: len(peer[limits]))
        print_recall("cleanlab, with its own thresholds", peer[CLEANLAB_THRESHOLDS[0]], faults)
        print_recall(f"cleanlab, with its best thresholds {best}", peer[best], faults)
    else:
        print("cleanlab is not installed, so it was not compared.")
    decisions = options.out / "decisions.csv"
    rows = (f"{undecided_row(suspects[rank], faulty)}accept\n" for rank in sorted(right.values()))
    decisions.write_text(HEADER + "".join(rows), "utf-8")
    return mend_dataset(faulty, decisions)


def train(copies, options):
    """Print each copy's mean scores over the training seeds. All runs share one cache of features."""
    settings = {"cache.folder": str(options.out / "features"), "cache.views": 1, **options.size}
    print("\n| Trained on | AP50 | AP | AP of each run |")
    for name, dataset in copies.items():
        objects, scores = dataset.all_objects(), []
        digest = zlib.crc32(objects["box"].tobytes() + objects["label"].tobytes())
        for seed in range(options.runs):
            run = options.out / f"{name}-{digest:08x}-{options.side}-{options.epochs}-{seed}"
            if not (path := run / "scores.json").exists():
                how = {"train_split": "train", "val_split": "none", "epochs": options.epochs, "seed": seed}
                detector = frcnn.train(dataset, run, settings=settings, resume=run.exists(), **how)
                path.write_text(json.dumps(frcnn.evaluate(copies["clean"], detector, split="test").summary))
            scores.append(json.loads(path.read_text()))
        means = (f"{np.mean([summary[key] for summary in scores]):.3f} |" for key in ("AP50", "AP"))
        print(f"| {name} |", *means, *(f"{summary['AP']:.3f}" for summary in scores), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a folder for this dataset's stages")
    parser.add_argument("--until", choices=["review", "train"], default="train", help="the last stage")
    parser.add_argument("--fraction", type=float, default=0.05, help="of the boxes, that get a fault")
    parser.add_argument("--seed", type=int, default=0, help="of the faults; the ranking was tuned on seed 1")
    parser.add_argument(
        "--minutes", type=float, default=9.5, help="for cross-validation, as in a default review"
    )
    parser.add_argument("--side", type=int, help="one input size, so that both stages share their features")
    parser.add_argument("--epochs", type=int, default=4, help="of each training")
    parser.add_argument("--runs", type=int, default=1, help="trainings of each copy, with different seeds")
    options = parser.parse_args()
    options.size = {"input.long_side": options.side} if options.side else {}
    options.out.mkdir(parents=True, exist_ok=True)

    original = clean(frcnn.read_dataset(options.data))[0]
    faulty, faults = plant(original, options.fraction, options.seed)
    mended = review(faulty, faults, options)
    if options.until == "train":
        train({"clean": original, "faulty": faulty, "mended": mended}, options)


if __name__ == "__main__":
    main()
