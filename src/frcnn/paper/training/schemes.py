"""Other ways to train a two-stage detector, each as a list of phases."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from frcnn.config.changes import with_changes
from frcnn.config.recipe import Recipe
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.model.batch import Batch
from frcnn.model.boxes import decode
from frcnn.model.branches.mask_head import MaskHead, mask_head_of
from frcnn.model.head import FeatureMaps, Losses, Positives
from frcnn.model.network import Network
from frcnn.model.pooler import Rois
from frcnn.model.torch_backend import two_stage_head
from frcnn.model.two_stage.roi_sampler import sample_rois
from frcnn.model.two_stage.rpn import Rpn
from frcnn.model.two_stage.rpn_losses import rpn_losses
from frcnn.paper.models.proposal_sources import build_proposal_source
from frcnn.paper.specs import scheme_of
from frcnn.training.budget import Budget
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey
from frcnn.training.trainer import Hook, State, Trainer
from frcnn.utils.console import note

_COPIES = 2  # of each true box, in which the mask head learns
_JITTER = 0.07  # the standard deviation of their deltas


@dataclass
class Phase:
    """By itself it is joint training, in which everything learns together."""

    name: str = "joint"

    def begin(self, network: Network, trained_stages: int) -> None:
        """Choose the parts that learn."""
        network.set_trainable_stages(trained_stages)

    def updates(self, batch: Batch) -> list[Batch]:
        """The parts of a batch, each of which makes one update of the weights."""
        return [batch]

    def losses(self, network: Network, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        return network.head.losses(maps, generator)


class SchemeTrainer(Trainer):
    """Its phases have equal parts of the run, and each has a learning rate schedule of its own."""

    def __init__(
        self, loader: Loader, recipe: Recipe, state: State, budget: Budget, hooks: Sequence[Hook] = ()
    ) -> None:
        self._phases = phases_of(loader.network, recipe)
        for phase in self._phases[: state.phase]:  # a resumed run's network goes through the same changes
            phase.begin(loader.network, recipe.trained_stages)
        super().__init__(loader, recipe, state, budget, [_NextPhase(), *hooks])

    def choose_weights(self) -> None:
        index = self.state.phase
        self._phases[index].begin(self.network, self.recipe.trained_stages)
        self.has_detector = index == len(self._phases) - 1
        if len(self._phases) > 1:
            note(f"Step {index + 1} of {len(self._phases)}: {self._phases[index].name}.")

    def step(self, keys: Sequence[ViewKey], batch: Batch) -> None:
        for part in self._phases[self.state.phase].updates(batch) if self.recipe.batch_size > 1 else [batch]:
            super().step(keys, part)

    def losses(self, batch: Batch) -> Losses:
        maps = self.network.feature_maps(self.with_backbone_maps(batch, self.generator))
        return self._phases[self.state.phase].losses(self.network, maps, self.generator)

    def schedule_progress(self) -> float:
        return self.state.progress * len(self._phases) - self.state.phase


class _NextPhase(Hook):
    def after_step(self, trainer: Trainer) -> None:
        if not trainer.has_detector and trainer.schedule_progress() >= 1:
            trainer.state.phase += 1
            trainer.choose_weights()
            trainer.start_optimiser()


class FullJoint(Phase):
    """The box head's loss also reaches the RPN, by way of the proposals' corners."""

    def losses(self, network: Network, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        head = two_stage_head(network)
        rpn = _rpn(network)
        batch = maps.batch
        outputs = rpn.outputs(maps)
        proposals = rpn.select_for_training(outputs, batch.limits)
        sampled = sample_rois(proposals, batch.targets, head.spec.roi_sampler, generator)
        return rpn_losses(outputs, batch, rpn.spec, generator) | head.roi_losses(maps, sampled, generator)


@dataclass
class _OnePart(Phase):
    trains_shared_layers: bool = True
    """Whether the neck learns too, and the backbone as far as it ever does."""
    prepare: Callable[[Network], None] = lambda _: None

    def begin(self, network: Network, trained_stages: int) -> None:
        self.prepare(network)
        network.set_trainable_stages(trained_stages if self.trains_shared_layers else 0)
        network.neck.requires_grad_(self.trains_shared_layers)


class RpnAlone(_OnePart):
    def begin(self, network: Network, trained_stages: int) -> None:
        super().begin(network, trained_stages)
        two_stage_head(network).box_head.requires_grad_(False)

    def updates(self, batch: Batch) -> list[Batch]:
        """As in the paper, half a batch at a time. There are always two, to keep processes in step."""
        return [batch[::2], batch[1::2] if len(batch) > 1 else batch]

    def losses(self, network: Network, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        rpn = _rpn(network)
        return rpn_losses(rpn.outputs(maps), maps.batch, rpn.spec, generator)


class BoxHeadAlone(_OnePart):
    """Fast R-CNN, in which two images share one sample of RoIs."""

    def begin(self, network: Network, trained_stages: int) -> None:
        super().begin(network, trained_stages)
        two_stage_head(network).proposal_source.requires_grad_(False)

    def losses(self, network: Network, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        head = two_stage_head(network)
        spec = head.spec.roi_sampler
        halved = replace(spec, sampler=replace(spec.sampler, count=(spec.sampler.count + 1) // 2))
        sampled = sample_rois(
            head.proposal_source.training_proposals(maps), maps.batch.targets, halved, generator
        )
        return head.roi_losses(maps, sampled, generator)


class MaskHeadAlone(Phase):
    """Adds masks to a detector whose boxes stay as they are. It learns in jittered true boxes."""

    def begin(self, network: Network, trained_stages: int) -> None:
        network.requires_grad_(False)
        _mask_head(network).requires_grad_(True)

    def losses(self, network: Network, maps: FeatureMaps, generator: torch.Generator) -> Losses:
        true = Rois.of([target.objects.boxes for target in maps.batch.targets])
        objects = torch.arange(len(true.boxes), device=true.boxes.device).repeat(_COPIES)
        jitter = _JITTER * torch.randn(len(objects), 4, generator=generator)
        rois = Rois(decode(jitter.to(true.boxes), true.boxes[objects]), true.images[objects])
        return _mask_head(network).losses(maps, Positives(rois, objects), generator)


def phase_count(spec: ModelSpec, recipe: Recipe) -> int:
    if not spec.has_rpn:
        return 1
    return {"alternating": 4, "unshared": 2}.get(scheme_of(recipe), 1)


def phases_of(network: Network, recipe: Recipe) -> list[Phase]:
    """The network must still have its first weights, to which the second of the four steps goes back."""
    if scheme_of(recipe) == "masks":
        return [MaskHeadAlone("the mask head")]
    if isinstance(network.spec.head, TwoStageSpec) and not network.spec.head.learned_proposals:
        return [BoxHeadAlone("Fast R-CNN")]
    if scheme_of(recipe) == "joint":
        return [Phase()]
    if scheme_of(recipe) == "full-joint":
        return [FullJoint("full joint")]
    first_backbone = deepcopy(network.backbone.state_dict())
    first_neck = deepcopy(network.neck.state_dict())

    def unshare(network: Network) -> None:
        """Leave the shared layers to the RPN, and give the box head fresh ones."""
        _rebuild_rpn(network, "backbone" if recipe.trained_stages else "neck")
        network.backbone.load_state_dict(first_backbone)
        network.neck.load_state_dict(first_neck)

    four_steps: list[Phase] = [
        RpnAlone("the RPN"),
        BoxHeadAlone("the box head, on layers of its own", prepare=unshare),
        RpnAlone(
            "the RPN, on the box head's layers", False, lambda network: _rebuild_rpn(network, "nothing")
        ),
        BoxHeadAlone("the box head alone", trains_shared_layers=False),
    ]
    return four_steps[: phase_count(network.spec, recipe)]


def _mask_head(network: Network) -> MaskHead:
    head = mask_head_of(network.head)
    assert head is not None
    return head


def _rpn(network: Network) -> Rpn:
    rpn = two_stage_head(network).proposal_source
    assert isinstance(rpn, Rpn)
    return rpn


def _rebuild_rpn(network: Network, unshared: str) -> None:
    """Give the RPN its own copy of the layers below it as they are now, or take that away."""
    old = _rpn(network)
    head = two_stage_head(network)
    network.spec = with_changes(network.spec, {"head.ablation.unshared": unshared})
    head.spec = network.spec.two_stage
    head.proposal_source = build_proposal_source(network.spec, network.backbone, network.neck)
    new = _rpn(network).to(old.objectness.weight.device)
    new.convolutions = old.convolutions
    new.objectness = old.objectness
    new.regressor = old.regressor
