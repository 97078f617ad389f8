"""Fine-tune a detector with masks on Penn-Fudan's pedestrians, in a PyTorch loop of your own.

python examples/penn_fudan.py PennFudanPed pedestrians.safetensors
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

import frcnn

AS_FLOATS = v2.ToDtype(torch.float32, scale=True)
AUGMENTED = v2.Compose([v2.RandomHorizontalFlip(), AS_FLOATS])


class Pedestrians(torch.utils.data.Dataset):
    """A photo's mask file paints each person with another number, and the background with 0."""

    def __init__(self, photos, transform):
        self.photos = photos
        self.transform = transform

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        photo = self.photos[index]
        image = tv_tensors.Image(Image.open(photo).convert("RGB"))
        painted = tv_tensors.Mask(Image.open(photo.parents[1] / "PedMasks" / f"{photo.stem}_mask.png"))
        masks = painted == painted[painted > 0].unique()[:, None, None]
        boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])  # a box ends after its last pixel
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:]),
            "masks": tv_tensors.Mask(masks),
            "labels": torch.zeros(len(masks), dtype=torch.long),
        }
        return self.transform(image, target)


def as_lists(pairs):
    return tuple(zip(*pairs, strict=True))


def main(folder, out, epochs=2, **design):
    torch.manual_seed(0)
    photos = sorted(Path(folder, "PNGImages").glob("*.png"))
    held_out = photos[::4]
    train = Pedestrians([photo for photo in photos if photo not in held_out], AUGMENTED)
    batches = DataLoader(train, batch_size=2, shuffle=True, collate_fn=as_lists)

    module = frcnn.torch_module(classes=["person"], masks=True, **design or {"model": "builtin"})
    module.to("cuda" if torch.cuda.is_available() else "cpu")
    optimiser = torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad], 2e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * len(batches))

    for epoch in range(1, epochs + 1):
        for images, targets in batches:
            loss = sum(module.losses(images, targets).values())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()

        images, truth = as_lists(Pedestrians(held_out, AS_FLOATS))
        found = module(images)
        for iou_type in ("bbox", "segm"):
            scores = frcnn.evaluate_arrays(truth, found, classes=module.classes, iou_type=iou_type)
            print(f"epoch {epoch}: {iou_type} AP {scores.summary['AP']:.3f}")
    module.save(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
