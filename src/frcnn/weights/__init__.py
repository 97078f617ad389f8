"""Weights on disk: our model file, and the pretrained backbones that training starts from."""
