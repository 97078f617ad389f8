"""Giving another library's untrained detector well-spread scores, and comparing its detections with ours."""

import numpy as np
import torch

# The deviation that each output layer is scaled to, by the ending of its name.
DEVIATIONS = {
    "cls_logits": 2,
    "objectness_logits": 2,
    "anchor_deltas": 0.2,
    "bbox_pred": 0.3,
    "cls_score": 2.5,
    "mask_fcn_logits": 3,
    "predictor": 3,
    "kps_score_lowres": 3,
    "score_lowres": 3,
}
SSD_DEVIATIONS = {"head.classification_head.module_list": 1.5, "head.regression_head.module_list": 1}


def spread(model, run):
    """Fit the norms and scale the output layers during `run()`, so that no two boxes score alike."""
    hooks = []

    def fit_norm(norm, inputs):
        norm.running_mean.copy_(inputs[0].mean(dim=(0, 2, 3)))
        norm.running_var.copy_(inputs[0].var(dim=(0, 2, 3)) + 0.01)
        norm.weight.uniform_(0.3, 0.7)
        norm.bias.normal_(0.2, 0.1)

    def scale_once(layer, deviation):
        def scale(layer, inputs, output):
            hook.remove()  # the RPN's layers run once for each level
            axes = [axis for axis in range(output.ndim) if axis != 1]
            factor = deviation / output.std(dim=axes).mean()
            layer.weight.mul_(factor)
            layer.bias.copy_((layer.bias - output.mean(dim=axes)) * factor)
            return layer.forward(*inputs)

        hook = layer.register_forward_hook(scale)

    def scale_whole(layer, deviation):  # SSD's last map has one cell, which has no deviation by channel
        def scale(layer, inputs, output):
            hook.remove()
            layer.weight.mul_(deviation / output.std())

        hook = layer.register_forward_hook(scale)

    for name, module in model.named_modules():
        if name in SSD_DEVIATIONS:
            for layer in module:
                scale_whole(layer, SSD_DEVIATIONS[name])
        elif hasattr(module, "running_var"):
            hooks.append(module.register_forward_pre_hook(fit_norm))
        elif deviation := DEVIATIONS.get(name.rpartition(".")[2]):
            scale_once(module, deviation)
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()
    return model


def torchvision_model(name, photo, **options):
    from torchvision.models import get_model

    torch.manual_seed(0)
    model = get_model(name, weights=None, weights_backbone=None, **options).eval()
    return spread(model, lambda: model([as_tensor(photo)]))


def as_tensor(photo):
    return torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255


def detections_of(model, photo):
    """A torchvision model's boxes, scores and labels, and its masks or keypoints if it gives them."""
    with torch.inference_mode():
        (found,) = model([as_tensor(photo)])
    extras = [found["masks"][:, 0] > 0.5] if "masks" in found else []
    extras += [found["keypoints"]] if "keypoints" in found else []
    return [column.numpy() for column in (found["boxes"], found["scores"], found["labels"], *extras)]


def agreeing(boxes, scores, labels, found):
    """For each of a peer's detections, whether we have it too: at an IoU of 0.98 and within 0.01 in score."""
    from frcnn.structures.boxes import iou

    same = (np.asarray(labels)[:, None] == np.array(found.names, int)) & (
        abs(np.asarray(scores)[:, None] - found.scores) <= 0.01
    )
    return (same & (iou(np.reshape(boxes, (-1, 4)), found.boxes) >= 0.98)).any(axis=1).tolist()


def agreeing_masks(boxes, labels, masks, found):
    """For each of a peer's [H, W] masks, whether our nearest detection of its class has an IoU of 0.98."""
    from frcnn.structures.boxes import iou

    nearness = (np.asarray(labels)[:, None] == np.array(found.names, int)) * iou(
        np.asarray(boxes), found.boxes
    )
    pairs = zip(masks, (found[index].mask for index in nearness.argmax(axis=1)), strict=True)
    return [(theirs & ours).sum() >= 0.98 * (theirs | ours).sum() for theirs, ours in pairs]


def agreeing_keypoints(boxes, keypoints, found):
    """For each of a peer's [N, K, 3] keypoints, whether our nearest detection has it within a pixel."""
    from frcnn.structures.boxes import iou

    ours = found.keypoints[iou(boxes, found.boxes).argmax(axis=1)]
    return (np.linalg.norm((ours - keypoints)[..., :2], axis=2) <= 1).ravel().tolist()
