"""The commands of the stored runs, with today's names for their settings, and ways to look at a release."""

import inspect
import signal
from unittest import mock

import torch
import typer

import frcnn
from frcnn.cli import app_for
from frcnn.training.optimiser import OptimizerStep

_SMALL = {
    "head.rpn.pre_nms_top_k": 100,
    "head.rpn.post_nms_top_k": 20,
    "head.rpn.post_nms_top_k_train": 20,
    "head.pooler.output_size": 3,
    "head.box_head.width": 24,
}
FROZEN = _SMALL | {
    "backbone": {"architecture": "test_vit", "weights": "", "layers": [1, 2]},
    "input": {"long_side": 128, "size_divisor": 16},
    "neck.channels": 8,
    "neck.inner_channels": 16,
}
RESNET = _SMALL | {
    "backbone": {"architecture": "test_resnet", "weights": "", "layers": [1]},
    "head.anchors.sizes": [[12, 24]],
    "neck.kind": "none",
    "input.long_side": 128,
    "trained_stages": 1,
    "head.rpn.width": 8,
    "optimiser": "adamw",
    "head.box_head.class_specific_boxes": True,
}
ZF = _SMALL | {
    "backbone.width": 1 / 16,
    "input": {"long_side": 200, "short_side": 200, "size_divisor": 1},
    "head.anchors.sizes": [[24, 40]],
    "head.rpn.min_size": 4,
    "head.rpn.objectness_loss": {"type": "sampled_cross_entropy", "count": 32},
    "head.box_head.dropout": 0,
    "head.roi_sampler.sampler.count": 32,
    "max_grad_norm": 5,
}
STOPPED = {
    # The folder, with its preset, its settings, and the update at which it was stopped.
    "stopped-frozen": ("dinov2-small", FROZEN, 4),
    "stopped-resnet": ("resnet18-fpn", RESNET, 4),
    "stopped-in-step-2": ("zf", ZF, 26),
}
TABLES = ["--preset=dinov2-small", "--only=II", "--images=4", "--test-images=3", "--epochs=1", "--device=cpu"]


def train(name, data, out):
    preset, settings, _ = STOPPED[name]
    options = {"epochs": 2, "seed": 3, "resume": True, "device": "cpu", "precision": "float32"}
    return frcnn.train(data, out, preset=preset, settings=settings, **options)


def stop_at(update):
    step, updates = OptimizerStep.step, iter(range(10**6))

    def stopping(*given):
        if next(updates) == update:
            signal.raise_signal(signal.SIGINT)
        return step(*given)

    return mock.patch.object(OptimizerStep, "step", stopping)


class MeasuredError(Exception):
    """Ends a run once its next update has been measured."""


def next_update(name, data, out):
    """How far the weights move in a resumed run's next update, on a loss that needs no data or randomness.

    That depends on each weight having been given back its own momentum.
    """
    step, moved = OptimizerStep.step, []

    def measuring(updater, losses, progress):
        weights = [weight for group in updater._groups() for weight in group["params"]]
        before = torch.cat([weight.detach().flatten() for weight in weights]).double()
        loss = sum(weight.square().sum() for weight in weights) / 100
        step(updater, {"loss": loss} if isinstance(losses, dict) else loss, progress)
        change = torch.cat([weight.detach().flatten() for weight in weights]).double() - before
        moved.extend([len(change), change.norm().item(), (change * before).sum().item()])
        raise MeasuredError

    try:
        with mock.patch.object(OptimizerStep, "step", measuring):
            train(name, data, out)
    except MeasuredError:
        return moved


def surface():
    """Every public name with its members and arguments, and every command with its flags."""

    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        by_place = [
            f"{place}: {p.name}" for place, p in enumerate(parameters) if p.kind == p.POSITIONAL_OR_KEYWORD
        ]
        return by_place + [f"{p.name}={p.default!r}" for p in parameters if p.default is not p.empty]

    def flags(name, command):
        if hasattr(command, "commands"):
            for word, inner in command.commands.items():
                yield from flags(f"{name} {word}", inner)
        yield name, [flag for parameter in command.params for flag in parameter.opts]

    found = dict(flags("frcnn", typer.main.get_command(app_for())))
    for name in frcnn.__all__:
        value = getattr(frcnn, name)
        if inspect.isfunction(value):
            found[name] = arguments(value)
            continue
        members = [*dir(value), *getattr(value, "__dataclass_fields__", ())]
        found[name] = sorted({member for member in members if not member.startswith("_")})
        methods = (member for member in found[name] if inspect.isfunction(getattr(value, member, None)))
        found |= {f"{name}.{method}": arguments(getattr(value, method)) for method in methods}
    return found
