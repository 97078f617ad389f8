"""Measure the labelling page: the work that it saves, the photos that it picks, and its waits.

    python benchmarks/labelling.py effort DATA... --out DIR [--photos 100]
    python benchmarks/labelling.py ranking DATA... --out DIR [--labels 20 50] [--seeds 3]
    python benchmarks/labelling.py waits DATA --out DIR [--photos 1000]

`effort` has a simulated person correct the page's suggestions to the true labels, through the page's routes.
An action is a click or a key. Drawing a box takes two, one for each corner, and so does moving two corners
of a loose one. Deleting a box takes one, as do choosing a class, selecting a box, clicking for a proposal and
confirming a photo. A box is good enough at an IoU of `--iou`. The person is compared with one who draws every
box, a class at a time. The model gets one round of learning for every `--boxes-per-round` boxes, and not a
time, so that the result does not depend on the machine.

`ranking` trains on photos that `frcnn data next` picks, and on random ones, and scores both on the test
split. Both begin with the same ten random photos. `waits` times a real server.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import httpx
import numpy as np
from fastapi.testclient import TestClient
from scipy.optimize import linear_sum_assignment

import frcnn
from frcnn.api.labelling import labelling, next_photos
from frcnn.cli.options import parse_settings
from frcnn.data.cleaning import clean
from frcnn.labelling.assisted.routes import create_app
from frcnn.structures.boxes import iou

FIRST_LABELS = 10
DRAWING = 2


def training_photos(data, folder, limit=None):
    """The cleaned training images, and a folder of links to them that has no labels."""
    dataset = frcnn.read_dataset(data).only_labelled()
    dataset = (dataset.split("train") if "train" in dataset.splits else dataset).shuffled(0)[:limit]
    dataset = clean(dataset)[0]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for sample in dataset.samples:
        (folder / sample.path.name).symlink_to(sample.path.resolve())
    return dataset


def true_labels(dataset):
    return {
        image.path.name: [{"name": one.name, "box": list(one.box)} for one in image[~image.ignored]]
        for image in dataset
    }


def boxes_of(labels):
    return np.array([label["box"] for label in labels], float).reshape(-1, 4)


def drawing_actions(truth):
    """The class that the last photo ended with is taken to come first in this one."""
    return DRAWING * len(truth) + max(len({label["name"] for label in truth}) - 1, 0) + 1


def correcting_actions(suggested, truth, propose, min_iou):
    """`propose(point, labels)` gives the box that the page shows under the pointer, which a click adds."""
    overlaps = iou(boxes_of(suggested), boxes_of(truth))
    pairs = zip(*linear_sum_assignment(overlaps * (overlaps >= min_iou), maximize=True), strict=True)
    kept = {column: suggested[row] for row, column in pairs if overlaps[row, column] >= min_iou}

    def finishing(kept):
        misnamed = [column for column, label in kept.items() if label["name"] != truth[column]["name"]]
        # One key names all the boxes that have no class, once the others of them have been renamed.
        unnamed = [truth[column]["name"] for column in misnamed if not kept[column]["name"]]
        together = max(map(unnamed.count, unnamed), default=0)
        actions = 2 * (len(misnamed) - together) + bool(together)
        labels = list(kept.values())
        drawn = []
        for column, label in enumerate(truth):
            if column in kept:
                continue
            proposed = propose(np.reshape(label["box"], (2, 2)).mean(axis=0).tolist(), labels)
            if proposed and iou(boxes_of([proposed]), boxes_of([label])).item() >= min_iou:
                actions += 1 + (proposed["name"] != label["name"])
            else:
                drawn.append(label)
            labels.append(label)
        return actions + drawing_actions(drawn)

    deleting = len(suggested) - len(kept)
    return min(deleting + finishing(kept), 1 + finishing({}))  # the second clears the photo first


def effort(data, out, options):
    truths = true_labels(dataset := training_photos(data, out / "photos", options.pool))
    shutil.rmtree(out / "labels", ignore_errors=True)
    classes = [
        name for name in dataset.classes if any(one["name"] == name for t in truths.values() for one in t)
    ]
    opening = labelling(out / "photos", out / "labels", classes=classes, settings=parse_settings(options.set))
    rows = []
    with opening as assistant, TestClient(create_app(assistant), "http://localhost") as client:
        for _ in range(min(options.photos, len(truths))):
            path = f"/api/photos/{client.post('/api/next?tab=a').json()['key']}"
            while (photo := client.get(f"{path}?tab=a").json())["waiting"]:
                assistant.work()
            truth = truths[photo["name"]]
            for _ in range(min(math.ceil((len(truth) + 1) / options.boxes_per_round), options.max_rounds)):
                client.get(f"/api/status?tab=a&photo={photo['key']}")
                assistant.work()  # while the person works on this photo

            def propose(point, labels, path=path):
                return client.post(f"{path}/proposal", json={"point": point, "labels": labels}).json()

            actions = [correcting_actions(photo["labels"], truth, propose, least) for least in options.iou]
            rows.append([drawing_actions(truth), *actions])
            saved = {"version": photo["version"], "state": "confirmed", "labels": truth}
            client.put(path, json=saved | {"suggested": photo["labels"]}).raise_for_status()
            if len(rows) % options.every == 0:
                tallies = client.get("/api/status").json()["tallies"][-options.every :]
                right, objects, suggested = (
                    sum(t[n] for t in tallies) for n in ("right", "objects", "suggested")
                )
                print(
                    f"{data.name}, photos {len(rows) - options.every + 1} to {len(rows)}: "
                    f"{shares(rows[-options.every :], options.iou)}; {right} of {objects} objects were among "
                    f"{suggested} suggestions, now from {assistant.suggester.name}",
                    flush=True,
                )
    print(f"{data.name}, all {len(rows)} photos: {shares(rows, options.iou)}")
    (out / "actions.json").write_text(json.dumps(rows))


def shares(rows, ious):
    drawing, *correcting = np.sum(rows, axis=0)
    parts = (
        f"{actions / drawing:.2f} at IoU {least}" for actions, least in zip(correcting, ious, strict=True)
    )
    return f"of {drawing} actions, {' and '.join(parts)}"


def ranking(data, out, options):
    pool = training_photos(data, out / "photos", options.pool)
    whole = frcnn.read_dataset(data)
    test = whole.split("test" if "test" in whole.splits else "val").shuffled(0)[: options.test_images]
    settings = {"cache.folder": str(out / "features")} | parse_settings(options.set)
    by_name = {sample.path.name: sample for sample in pool.samples}

    def trained(samples, seed):
        shutil.rmtree(out / "run", ignore_errors=True)
        epochs = max(options.views // len(samples), 1)
        part = pool.with_samples(samples)
        return frcnn.train(part, out / "run", epochs=epochs, val_split="none", seed=seed, settings=settings)

    scores = []
    for seed in range(options.seeds):
        shuffled = pool.shuffled(seed).samples
        chosen = list(shuffled[:FIRST_LABELS])
        detector = trained(chosen, seed)
        for labels in options.labels:
            best = next_photos(out / "photos", detector, labels - len(chosen))
            chosen += [by_name[photo.image.name] for photo in best]
            detector = trained(chosen, seed)
            models = detector, trained(shuffled[:labels], seed)
            by_rank, by_chance = (frcnn.evaluate(test, model).summary["AP"] for model in models)
            scores.append((labels, by_rank, by_chance))
            objects = [sum(len(s.objects) for s in samples) for samples in (chosen, shuffled[:labels])]
            print(
                f"{data.name}, seed {seed}, {labels} photos: "
                f"AP {by_rank:.3f} by rank ({objects[0]} objects), "
                f"{by_chance:.3f} at random ({objects[1]} objects)",
                flush=True,
            )
    return scores


@contextmanager
def served(photos, out):
    command = [sys.executable, "-m", "frcnn", "label", photos, "--out", out, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "http://" in line).split()[-1]
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.terminate()


def waits(data, out, options):
    """The dataset's photos come again under other names, until there are enough."""
    dataset = training_photos(data, out / "photos", options.photos)
    truths = true_labels(dataset)
    for number in range(len(dataset), options.photos):
        path = dataset.samples[number % len(dataset)].path
        (out / "photos" / f"{number}~{path.name}").symlink_to(path.resolve())
    shutil.rmtree(out / "labels", ignore_errors=True)

    def next_photo():
        photo = client.post("/api/next?tab=a").json()
        client.get(photo["picture"]).raise_for_status()
        return photo

    started = time.monotonic()
    with served(out / "photos", out / "labels") as client:
        client.get("/").raise_for_status()
        photo = next_photo()
        print(f"With {options.photos} photos, the first one showed after {time.monotonic() - started:.1f} s.")
        for confirmed in range(1, options.confirmations + 1):
            labels = truths[photo["name"].rpartition("~")[2]]
            saved = {"version": photo["version"], "state": "confirmed", "labels": labels}
            started = time.monotonic()
            client.put(f"/api/photos/{photo['key']}", json=saved).raise_for_status()
            photo = next_photo()
            shown = time.monotonic() - started
            while True:
                status = client.get(f"/api/status?tab=a&photo={photo['key']}").json()
                if status["failure"] or status["learnedFrom"] >= confirmed:
                    break
                time.sleep(0.2)
            learned = time.monotonic() - started
            print(
                f"Photo {confirmed}: the next came in {shown:.2f} s, and it was learned in {learned:.1f} s."
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=["effort", "ranking", "waits"])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--photos", type=int, default=100)
    parser.add_argument("--pool", type=int, help="how many of the training photos there are to choose from")
    parser.add_argument("--set", action="append", help="a setting of the model that learns")
    parser.add_argument("--iou", type=float, nargs="+", default=[0.5, 0.7])
    parser.add_argument("--boxes-per-round", type=int, default=5)
    parser.add_argument("--max-rounds", type=int, default=4, help="for one photo")
    parser.add_argument("--every", type=int, default=10, help="the photos in one point of the curve")
    parser.add_argument("--labels", type=int, nargs="+", default=[20, 50])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--views", type=int, default=1000, help="that each model of `ranking` learns from")
    parser.add_argument("--test-images", type=int)
    parser.add_argument("--confirmations", type=int, default=10)
    options = parser.parse_args()
    stage = {"effort": effort, "ranking": ranking, "waits": waits}[options.stage]
    results = [stage(data, options.out / data.name, options) for data in options.data]
    for labels in options.labels if stage is ranking else ():
        _, by_rank, by_chance = zip(
            *(row for rows in results for row in rows if row[0] == labels), strict=True
        )
        print(f"Mean AP at {labels} photos: {fmean(by_rank):.3f} by rank, {fmean(by_chance):.3f} at random")


if __name__ == "__main__":
    main()
