"""How a planned run begins, and which trainer it gets. `frcnn.paper` has the only other procedure."""

import torch
from msgspec.structs import replace

from frcnn.config.presets import MASKS, Preset
from frcnn.config.settings import from_paper
from frcnn.data.class_names import matching_labels
from frcnn.model.network import Network
from frcnn.training.card_trainer import CardTrainer, suits_card_trainer
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.training.trainer import Trainer
from frcnn.utils.console import note, shortened
from frcnn.weights.model_file import has_mask_head, load_model
from frcnn.weights.pretrained import load_pretrained, pretrained_file, suited_to_file
from frcnn.weights.sources import model_path
from frcnn.weights.transfer import start_from


class Procedure:
    trains_detector = True
    """False, where the boxes and scores of the first model must stay as they are."""

    def trainer_for(self, plan: TrainPlan) -> type[Trainer]:
        return CardTrainer if suits_card_trainer(plan.model, plan.runtime) else Trainer

    def prepared(self, plan: TrainPlan) -> TrainPlan:
        """Check the plan as it was asked for, and change what this procedure needs changed."""
        return plan

    def with_inputs(self, plan: TrainPlan) -> TrainPlan:
        """Give the finished plan's images whatever the network reads beside their pixels."""
        return plan

    def initialise(self, network: Network, plan: TrainPlan) -> None:
        """Set any weights that are fitted to the data, before trained ones take their place."""

    def first_network(self, plan: TrainPlan) -> Network:
        """The network before training: from another model, or else with its backbone's pretrained weights."""
        first_model = plan.first_model
        backbone = plan.model.backbone
        source = None
        pretrained = None
        if first_model:
            path = model_path(first_model)
            source = load_model(path, {MASKS: has_mask_head(path)})
            known = source.spec.backbone
            mean = backbone.pixel_mean or known.pixel_mean
            backbone = replace(backbone, pixel_mean=mean, pixel_std=backbone.pixel_std or known.pixel_std)
        elif backbone.weights:
            pretrained = pretrained_file(backbone)
            backbone = suited_to_file(backbone, pretrained)
        torch.default_generator.manual_seed(plan.options.seed)
        network = Network(replace(plan.model, backbone=backbone), plan.train.classes)
        self.initialise(network, plan)
        if source:
            start_from(network, source, str(first_model))
            if plan.options.weights:
                _warn_of_lost_classes(source, network, plan.options.weights)
            if not self.trains_detector or plan.options.keep_classes:
                network.calibration = source.calibration
        elif pretrained:
            load_pretrained(network, pretrained)
        note(_announcement(plan))
        return network.to(plan.runtime.device)


def procedure_of(preset: Preset) -> Procedure:
    return from_paper("training.procedure:PaperProcedure")(preset) if preset.needs_paper else Procedure()


def _warn_of_lost_classes(source: Network, network: Network, name: str) -> None:
    kept = matching_labels(source.classes, network.classes)
    if lost := [known for label, known in enumerate(source.classes) if label not in kept]:
        note(
            f"The new model will not find {shortened(lost)}, which {name} does and the data lacks. "
            "To keep them, give --keep-classes."
        )


def _announcement(plan: TrainPlan) -> str:
    """Names the backbone that really runs, which a setting may have made another than the preset's."""
    backbone = plan.model.backbone
    size = plan.model.input
    origin = plan.first_model or backbone.weights or "random weights"
    state = "fine-tuned" if plan.recipe.trained_stages else "frozen"
    side = min(size.short_side or size.long_side, size.long_side)
    only = " (the only size that it takes)" if backbone.fixed_size else ""
    tiles = f", in tiles of {size.tile}," if size.tile else ""
    return (
        f"Training on the backbone {backbone.architecture} ({state}, from {origin}) "
        f"at {side} pixels{only}{tiles} on {plan.runtime.for_model(plan.model)}."
    )
