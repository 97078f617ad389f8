"""Labelling photos with a model's help, and finding and mending wrong labels.

Only `cross_validation` and `assisted.learner` import torch.
"""
