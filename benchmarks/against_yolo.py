"""Train checkouts of frcnn and an Ultralytics model in turn, for the same minutes, and print their scores.

python benchmarks/against_yolo.py DATA... --yolo WEIGHTS --out DIR [--checkout FOLDER]... [--split test]
python benchmarks/against_yolo.py DATA --yolo WEIGHTS --out DIR --minutes 2 --photos 5 10 20 --plot FILE
python benchmarks/against_yolo.py DATA --yolo SEGMENTATION_WEIGHTS --out DIR --masks

Each DATA needs a training split and the split that is scored. Trials that DIR already holds are not repeated.
"""

import argparse
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

import frcnn

BENCHMARKS = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Checkout:
    folder: Path
    flags: tuple[str, ...] = ()

    @property
    def name(self):
        commit = output_of(["git", "-C", self.folder, "describe", "--always", "--dirty"]).strip()
        return " ".join(["frcnn", commit, *self.flags])

    def detections(self, data, photos, run, minutes, seed):
        command, source = [sys.executable, "-m", "frcnn"], str(self.folder.resolve() / "src")
        training = ["train", data, "--out", run, "--minutes", minutes, "--seed", seed, *self.flags]
        output_of([*command, *training], PYTHONPATH=source)
        detection = ["detect", photos, "--model", run, "--threshold", 0.001, "--json"]
        return output_of([*command, *detection], PYTHONPATH=source)


@dataclass(frozen=True)
class Yolo:
    weights: Path

    @property
    def name(self):
        return self.weights.stem

    def detections(self, data, photos, run, minutes, seed):
        script = [sys.executable, BENCHMARKS / "train_yolo.py", self.weights, data / "data.yaml", photos]
        return output_of([*script, "--out", run, "--minutes", minutes, "--seed", seed])


def output_of(command, **environment):
    words = [str(word) for word in command]
    return subprocess.check_output(words, env=os.environ | environment, text=True)


def write_copies(source, folder, split, photo_count, seed):
    """What every trainer learns from, and apart from it what it is scored on."""
    dataset = frcnn.read_dataset(source)
    learned = dataset.split("train").shuffled(seed).samples[:photo_count]
    # Someone with a few labelled photos has no others to validate on. The scored split chooses no weights.
    if photo_count is None and "val" in dataset.splits and split != "val":
        learned = (*learned, *dataset.split("val").samples)
    frcnn.write_dataset(dataset.split(split), folder / "truth", "yolo")
    frcnn.write_dataset(dataset.with_samples(learned), folder / "data", "yolo")


def trial(trainer, source, photo_count, seed, options):
    """One trainer's AP and AP50 after one training, and then those of its masks if it gives any."""
    folder = options.out / f"{source.name}, {photo_count or 'all'} photos, seed {seed}, {options.split}"
    if not (folder / "data").exists():
        write_copies(source, folder, options.split, photo_count, seed)
    name = f"{trainer.name}, {options.minutes:g} minutes"
    if not (found := folder / f"{name}.jsonl").exists():
        photos = folder / "truth" / "images" / options.split
        found.write_text(trainer.detections(folder / "data", photos, folder / name, options.minutes, seed))
    kinds = ["bbox", "segm"] if '"mask":' in found.read_text() else ["bbox"]
    summaries = [frcnn.evaluate(folder / "truth", found, iou_type=kind).summary for kind in kinds]
    return [summary[name] for summary in summaries for name in ("AP", "AP50")]


def cell_of_means(trials):
    # If only some datasets have masks, the mean is of the boxes' figures alone.
    return ", ".join(f"{statistics.mean(figure):.3f}" for figure in zip(*trials, strict=False))


def plot(scores, trainers, options):
    """AP against the number of labelled photos, with a dot for each seed and a line through their means."""
    figure = Figure(figsize=(5 * len(options.data), 3.8), layout="constrained")
    for axes, source in zip(
        figure.subplots(1, len(options.data), squeeze=False)[0], options.data, strict=True
    ):
        for index, trainer in enumerate(trainers):
            by_count = [[seed[0] for seed in scores[source, count, trainer]] for count in options.photos]
            axes.plot(options.photos, by_count, ".", color=f"C{index}", alpha=0.5)
            axes.plot(
                options.photos, [*map(statistics.mean, by_count)], color=f"C{index}", label=trainer.name
            )
        axes.set(title=f"{source.name}, after {options.minutes:g} minutes", xscale="log", ylim=(0, None))
        axes.set(xlabel="labelled photos", ylabel=f"{options.split} AP")
        axes.set_xticks(options.photos, options.photos)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(options.plot, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--yolo", type=Path, help="the peer's weights; without them only frcnn is trained")
    parser.add_argument("--checkout", type=Path, action="append", help="by default, this one")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--split", choices=["val", "test"], default="val", help="choose designs on val")
    parser.add_argument("--photos", type=int, nargs="+", default=[None], help="learn from so many photos")
    parser.add_argument("--seeds", type=int, default=1, help="each cell is the mean of so many trainings")
    parser.add_argument("--masks", action="store_true", help="also train with --no-masks, to see their cost")
    parser.add_argument("--also", action="append", default=[], help="also train with these flags, in quotes")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--plot", type=Path, help="draw AP against --photos into this file")
    options = parser.parse_args()
    if options.plot and None in options.photos:
        parser.error("--plot needs --photos")
    trainers = [Checkout(folder) for folder in options.checkout or [BENCHMARKS.parent]]
    if options.masks:
        trainers.append(Checkout(trainers[0].folder, ("--no-masks",)))
    trainers += [Checkout(trainers[0].folder, tuple(flags.split())) for flags in options.also]
    if options.yolo:
        trainers.append(Yolo(options.yolo))

    rows = [
        [
            "AP and AP50" + " of boxes, then of masks" * options.masks,
            "Photos",
            *(trainer.name for trainer in trainers),
        ]
    ]
    rows.append(["---"] * len(rows[0]))
    scores = {}
    for source, photo_count in product(options.data, options.photos):
        rows.append([source.name, str(photo_count or "all")])
        for trainer in trainers:
            by_seed = [trial(trainer, source, photo_count, seed, options) for seed in range(options.seeds)]
            scores[source, photo_count, trainer] = by_seed
            rows[-1].append(cell_of_means(by_seed))
    if len(options.data) > 1:
        for photo_count in options.photos:
            rows.append(["Mean", str(photo_count or "all")])
            for trainer in trainers:
                trials = [seed for source in options.data for seed in scores[source, photo_count, trainer]]
                rows[-1].append(cell_of_means(trials))
    for row in rows:
        print(f"| {' | '.join(row)} |")
    if options.plot:
        plot(scores, trainers, options)


if __name__ == "__main__":
    main()
