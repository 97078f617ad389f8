"""Datasets and images: reading them as written, and cleaning them for training."""
