"""What the paper's settings change in a run: its checks, its inputs, its first weights and its trainer."""

from dataclasses import replace

from frcnn.config.presets import MASKS, Preset
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.data.outlines import has_outline
from frcnn.model.network import Network
from frcnn.paper.specs import SvmHeadSpec, paper_head, scheme_of
from frcnn.paper.training.multibox import fit_priors, with_box_weight
from frcnn.paper.training.proposals import with_proposals
from frcnn.paper.training.schemes import SchemeTrainer
from frcnn.paper.training.svms import SvmTrainer
from frcnn.training.plan.train_plan import Choice, TrainPlan
from frcnn.training.procedure import Procedure
from frcnn.utils.errors import SettingError, needing_extra


class PaperProcedure(Procedure):
    def __init__(self, preset: Preset) -> None:
        self._scheme = scheme_of(preset.recipe)
        self.trains_detector = self._scheme != "masks"
        self.trainer = SchemeTrainer
        if isinstance(preset.model.head, SvmHeadSpec):
            with needing_extra("an SVM"):  # found out now, and not after fine-tuning
                import sklearn  # noqa: F401
            self.trainer = SvmTrainer

    def prepared(self, plan: TrainPlan) -> TrainPlan:
        self._check(plan)
        if self._scheme == "masks":  # which learns nothing from images without outlines
            outlined = plan.train.with_samples(s for s in plan.train.samples if has_outline(s.objects).any())
            choice = Choice({MASKS: True}, "The scheme masks trains the mask head.", is_said=False)
            return replace(plan, train=outlined).with_choice(choice)
        if self._scheme == "full-joint":
            reason = "Full joint training pools with RoIAlign, since a maximum has no gradient for its box."
            return plan.with_choice(Choice({"head.pooler.kind": "align"}, reason))
        return with_box_weight(plan)

    def with_inputs(self, plan: TrainPlan) -> TrainPlan:
        if not plan.model.head.needs_proposals:
            return plan
        train, val = plan.runtime.group.from_rank_zero(lambda: with_proposals(plan))
        return replace(plan, train=train, val=val)

    def initialise(self, network: Network, plan: TrainPlan) -> None:
        fit_priors(network, plan.train, plan.options.seed)

    def _check(self, plan: TrainPlan) -> None:
        scheme = self._scheme
        head = plan.model.head
        if plan.options.teacher and (scheme != "joint" or head.needs_proposals):
            raise SettingError("a student learns all at once, with the scheme joint and its own proposals")
        if scheme == "masks" and not plan.options.weights:
            raise SettingError("the scheme masks adds masks to a trained detector; give one with --weights")
        is_for_an_rpn = scheme not in ("joint", "masks")
        if not isinstance(head, TwoStageSpec):
            if is_for_an_rpn:
                raise SettingError(f"the scheme {scheme} is for two stages; add --set scheme=joint")
        elif is_for_an_rpn and head.learned_proposals == "multibox":
            raise SettingError(f"the scheme {scheme} is for an RPN; add --set scheme=joint")
        elif paper_head(plan.model).ablation.unshared != "nothing":
            raise SettingError("head.ablation.unshared follows from the scheme; use --set scheme=unshared")
