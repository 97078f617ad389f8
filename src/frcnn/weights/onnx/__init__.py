"""Exporting a network as an ONNX file."""
