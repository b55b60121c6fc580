"""Holds what is particular to onnx."""
