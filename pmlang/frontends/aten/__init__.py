"""Graphs of ATen operators, as `torch.export` and `torch.compile` trace them."""
