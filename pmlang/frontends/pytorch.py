"""Importing PyTorch modules, through `torch.export`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pmlang.errors import UnsupportedError
from pmlang.lang import Node
from pmlang.progress import working


@contextmanager
def importing_torch(function: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"{function} needs {error.name}: pip install torch") from None


@working("Importing")
def from_pytorch(
    module: Any, example: Any = (), kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Node:
    """Import a module as it computes on `example` and `kwargs`, the arguments of its `forward`.

    Inputs are named as in `forward`, and states as in `state_dict()`. The results are "output",
    "output_1" and so on. `dynamic_shapes` is that of `torch.export.export`, and may name a size by a string.
    """
    with importing_torch("from_pytorch"):
        import torch

        from pmlang.frontends.aten.exporting import export
        from pmlang.frontends.aten.importing import import_program
    if not isinstance(module, torch.nn.Module):
        raise UnsupportedError(f"from_pytorch takes a torch.nn.Module, not a {type(module).__name__}")
    args = tuple(example) if isinstance(example, tuple | list) else (example,)
    return import_program(type(module).__name__, *export(module, args, kwargs or {}, dynamic_shapes))
