"""How well default models count with no flag, and whether their scores mean what they say.

python benchmarks/counting.py DATA... --out runs/counting --plot docs/reliability.png

Each dataset trains one model on all its photos and one on ten, and both are judged on its test split.
Finished runs in the folder are used again.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import frcnn
from frcnn.data.cleaning import clean
from frcnn.evaluation.calibrating import count_errors, match_at_iou50, scores_and_hits
from frcnn.evaluation.inputs import evaluation_input
from frcnn.evaluation.outcomes import Outcomes
from frcnn.evaluation.results import NameResolver, collect

THRESHOLDS = np.arange(2, 100) / 100
BINS = np.linspace(0, 1, 6)
MIN_IN_BIN = 10


def judged(detector: frcnn.Detector, test: frcnn.Dataset) -> Outcomes:
    found = detector.detect_many([sample.path for sample in test.samples], THRESHOLDS[0])
    return match_at_iou50(evaluation_input(test, collect(NameResolver(test), found)))


def reliability(outcomes: Outcomes) -> np.ndarray:
    """For each range of scores that has enough boxes, their mean score and the share that is right."""
    scores, is_right = scores_and_hits(outcomes)
    bins = [np.digitize(scores, BINS[1:-1]) == number for number in range(len(BINS) - 1)]
    return np.array([(scores[one].mean(), is_right[one].mean()) for one in bins if one.sum() >= MIN_IN_BIN])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="which ten photos are drawn")
    options = parser.parse_args()

    figure = Figure(figsize=(8, 4), layout="constrained")
    panels = dict(zip(("all", "ten"), figure.subplots(1, 2, sharey=True), strict=True))
    print("| Data | Photos | Default threshold | Count error | With hindsight | Ratio |")
    for path in options.data:
        dataset = frcnn.read_dataset(path)
        test, _ = clean(dataset.split("test"))
        for photos, data in (("all", dataset), ("ten", dataset.split("train").shuffled(options.seed)[:10])):
            run = options.out / f"{path.name}-{photos}"
            if not (run / "model.safetensors").exists():
                frcnn.train(data, run)
            detector = frcnn.load(run, masks=False)
            outcomes = judged(detector, test)
            (error,) = count_errors(outcomes, np.array([detector.threshold]))
            best = count_errors(outcomes, THRESHOLDS).min()
            row = f"{detector.threshold:.2f} | {error:.3f} | {best:.3f} | {error / best:.2f}"
            print(f"| {path.name} | {photos} | {row} |", flush=True)
            panels[photos].plot(*reliability(outcomes).T, "o-", label=path.name)
    for title, panel in zip(("Trained on all photos", "Trained on ten photos"), panels.values(), strict=True):
        panel.plot([0, 1], [0, 1], ":", color="grey")
        panel.set(title=title, xlabel="Score", xlim=(0, 1), ylim=(0, 1))
    panels["all"].set_ylabel("Share of the boxes that are right")
    panels["all"].legend()
    if options.plot:
        figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
