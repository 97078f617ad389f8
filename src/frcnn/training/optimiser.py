"""Updating the weights."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frcnn.config.recipe import Recipe
from frcnn.model.head import Losses, trainable_parameters
from frcnn.model.network import Network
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


def _optimisers(network: Network, recipe: Recipe) -> list[torch.optim.Optimizer]:
    rate = recipe.learning_rate
    decay = recipe.weight_decay
    if recipe.optimiser == "sgd":  # as in Caffe, a bias learns twice as fast
        biases = {getattr(module, "bias", None) for module in network.modules()}
        groups = [
            {
                "params": [weight for weight in trainable_parameters(network) if weight not in biases],
                "lr": rate,
            },
            {
                "params": [weight for weight in trainable_parameters(network) if weight in biases],
                "lr": 2 * rate,
            },
        ]
        return [torch.optim.SGD(groups, momentum=_MOMENTUM, weight_decay=decay)]
    backbone, hidden, other = network.parameter_groups()
    groups = [
        {"params": other, "lr": rate, "weight_decay": 0},
        {"params": backbone, "lr": recipe.backbone_learning_rate, "weight_decay": decay},
    ]
    adamw = partial(torch.optim.AdamW, betas=(_MOMENTUM, 0.99), fused=True)
    for_hidden = Muon if recipe.optimiser == "muon" else adamw
    return [adamw(groups), for_hidden(hidden, lr=rate, weight_decay=decay)]


class OptimizerStep:
    """Takes one training step at a time. Muon serves only the new hidden layers, and AdamW the rest."""

    def __init__(self, network: Network, recipe: Recipe, runtime: Runtime) -> None:
        self._names: dict[Tensor, str] = {
            weight: name for name, weight in network.named_parameters() if weight.requires_grad
        }
        self._optimisers = _optimisers(network, recipe)
        self._peak_rates = [group["lr"] for group in self._groups()]
        self._scaler = torch.GradScaler(runtime.device.type, 2.0**10, enabled=runtime.dtype == torch.float16)
        self._recipe = recipe
        self._runtime = runtime

    def step(self, losses: Losses, progress: float) -> dict[str, float] | None:
        """Learn from the losses, `progress` of the way through a phase, and return their values.

        A step whose losses or gradients are not finite changes nothing, and returns None.
        """
        recipe = self._recipe
        parts = torch.stack(list(losses.values()))
        self._set_rates(progress)
        with self._runtime.true_float32():
            self._scaler.scale(parts.sum()).backward()
        for optimiser in self._optimisers:
            self._scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(list(self._names), recipe.max_grad_norm or math.inf)
        values = torch.cat([parts.detach(), norm.to(parts)[None]]).tolist()  # the step's one wait for a GPU
        is_finite = all(self._runtime.group.all_gather(math.isfinite(sum(values))))
        for optimiser in self._optimisers:
            if is_finite:
                self._scaler.step(optimiser)
            optimiser.zero_grad()
        self._scaler.update()
        return dict(zip(losses, values, strict=False)) if is_finite else None

    def update(self, progress: float) -> None:
        """Only the update, by gradients that are computed and clipped already."""
        self._set_rates(progress)
        for optimiser in self._optimisers:
            optimiser.step()

    def state(self) -> dict[str, Any]:
        """The momentum and the like of each parameter, by its name, and the loss scaler's state."""
        moments = {
            self._names[weight]: moment
            for optimiser in self._optimisers
            for weight, moment in optimiser.state.items()
        }
        return {"moments": moments, "scaler": self._scaler.state_dict()}

    def load_state(self, state: dict[str, Any]) -> None:
        for optimiser in self._optimisers:
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            moments = {
                index: {
                    key: _laid_out_like(value, weight)
                    for key, value in state["moments"][self._names[weight]].items()
                }
                for index, weight in enumerate(weights)
                if self._names[weight] in state["moments"]
            }
            optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        if state["scaler"]:  # empty unless the run was in float16
            self._scaler.load_state_dict(state["scaler"])

    def _set_rates(self, progress: float) -> None:
        for group, peak in zip(self._groups(), self._peak_rates, strict=True):
            group["lr"] = peak * rate_at(progress, self._recipe.warmup_fraction, self._recipe.step_decay_at)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self._optimisers for group in optimiser.param_groups]


def _laid_out_like(moment: Tensor, weight: Tensor) -> Tensor:
    """The fused optimisers take a moment to lie in memory as its weight does."""
    return torch.empty_like(weight).copy_(moment) if moment.shape == weight.shape and moment.ndim else moment


def rate_at(progress: float, warmup_fraction: float, step_decay_at: float = 0) -> float:
    """The fraction of the peak rate: a warmup from a tenth, then linear decay or a step down to a tenth."""
    if progress < warmup_fraction:
        return 0.1 + 0.9 * progress / warmup_fraction
    if step_decay_at:
        return 1 if progress < step_decay_at else 0.1
    return max((1 - progress) / (1 - warmup_fraction), 0)
