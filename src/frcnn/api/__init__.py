"""The functions of the public interface. Those that run a network import torch when they are called."""
