"""Boxes, masks, instances and the transforms that move them."""
