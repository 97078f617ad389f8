"""Updating the weights."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frcnn.core.recipe import Recipe
from frcnn.core.team import team
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Momentum whose updates are made nearly orthogonal, scaled to suit AdamW's learning rates.

    PyTorch's own takes no convolutions and always works in bfloat16, which crawls on most CPUs.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                update = orthogonalise(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view(weight.shape), alpha=group["lr"] * 0.2 * math.sqrt(max(update.shape)))


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring a matrix's singular values near 1 with Newton-Schulz steps.

    The steps run on the small Gram matrix, so the long side is multiplied only twice.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T

    def polynomial(gram: Tensor) -> Tensor:
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        return factor

    total = factor = polynomial(gram)
    for _ in range(_NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        total = factor @ total
    return total @ matrix


def _optimisers(learning: dict[str, Tensor], recipe: Recipe) -> list[torch.optim.Optimizer]:
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimiser == "sgd":  # as in Caffe, a bias learns twice as fast
        groups = [
            {
                "params": [own for name, own in learning.items() if name.endswith("bias") == bias],
                "lr": rate * (1 + bias),
            }
            for bias in (False, True)
        ]
        return [torch.optim.SGD(groups, momentum=_MOMENTUM, weight_decay=decay)]
    pretrained = [own for name, own in learning.items() if name.startswith("backbone.")]
    new = {name: own for name, own in learning.items() if not name.startswith("backbone.")}
    hidden = [new.pop(name) for name in list(new) if new[name].ndim > 1 and ".output." not in name]
    groups = [
        {"params": list(new.values()), "lr": rate, "weight_decay": 0},
        {"params": pretrained, "lr": recipe.backbone_learning_rate, "weight_decay": decay},
    ]
    adamw = partial(torch.optim.AdamW, betas=(_MOMENTUM, 0.99), fused=True)
    return [
        adamw(groups),
        (Muon if recipe.optimiser == "muon" else adamw)(hidden, lr=rate, weight_decay=decay),
    ]


class Updater:
    """Takes one training step at a time. Muon serves only the new hidden layers, and AdamW the rest."""

    def __init__(self, network: FasterRcnn, recipe: Recipe, runtime: Runtime) -> None:
        learning: dict[str, Tensor] = {
            name: own for name, own in network.named_parameters() if own.requires_grad
        }
        self._weights, self._optimisers = list(learning.values()), _optimisers(learning, recipe)
        self._peaks = [group["lr"] for group in self._groups()]
        self._scaler = torch.GradScaler(runtime.device.type, 2.0**10, enabled=runtime.dtype == torch.float16)
        self._recipe = recipe

    def step(self, loss: Tensor, progress: float) -> bool:
        """Learn from a loss, `progress` of the way through a stage. A step that is not finite is refused."""
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            group["lr"] = peak * rate_at(progress, self._recipe.warm_up, self._recipe.drop_at)
        self._scaler.scale(loss).backward()
        for optimiser in self._optimisers:
            self._scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(self._weights, self._recipe.most_gradient or math.inf)
        finite = all(team().gather(bool((loss + norm).isfinite())))
        for optimiser in self._optimisers:
            if finite:
                self._scaler.step(optimiser)
            optimiser.zero_grad()
        self._scaler.update()
        return finite

    def state(self) -> list[dict[str, Any]]:
        return [*(optimiser.state_dict() for optimiser in self._optimisers), self._scaler.state_dict()]

    def load_state(self, state: list[dict[str, Any]]) -> None:
        for optimiser, own in zip(self._optimisers, state, strict=False):
            optimiser.load_state_dict(own)
        if state[-1]:  # empty unless the run was in float16
            self._scaler.load_state_dict(state[-1])

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self._optimisers for group in optimiser.param_groups]


def rate_at(progress: float, warm_up: float, drop_at: float = 0) -> float:
    """The share of the peak rate: a rise from a tenth, then a drop to a tenth or a fall to nothing."""
    if progress < warm_up:
        return 0.1 + 0.9 * progress / warm_up
    if drop_at:
        return 1 if progress < drop_at else 0.1
    return max((1 - progress) / (1 - warm_up), 0)
