"""The graphs of core ATen operators that `torch.compile` traces.

They don't go through ONNX as `from_pytorch` does, because PyTorch's exporter has no backward operators.
"""
