"""A module as a graph of ATen operators, which takes and gives flat lists."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim
from torch.nn import functional
from torch.utils import _pytree as pytree

from pmlang.errors import PmlangError, UnknownNameError, UnsupportedError
from pmlang.frontends.aten import caches, recurrent
from pmlang.frontends.aten.decompositions import export_decompositions
from pmlang.frontends.aten.sizes import Symbolic

ROOT = "root."  # before the names of the module's parts


class Argument(NamedTuple):
    """A tensor that the module takes, or an int that is to stay free."""

    name: str
    example: Any
    freed: Any  # its part of `dynamic_shapes`

    @property
    def free_axes(self) -> dict[int, Any]:
        axes = self.freed.items() if isinstance(self.freed, Mapping) else enumerate(self.freed or ())
        return {axis % self.example.ndim: dim for axis, dim in axes if not isinstance(dim, int | None)}

    def size_name(self, axis: int) -> str:
        dim = self.free_axes.get(axis)
        return dim if isinstance(dim, str) else getattr(dim, "__name__", f"{self.name}_dim{axis}")

    @property
    def hints(self) -> Any:
        if not isinstance(self.example, Tensor):
            return _hint(self.freed)
        return {axis: _hint(dim) for axis, dim in self.free_axes.items()}


def _hint(dim: Any) -> Any:
    """PyTorch finds how sizes are related, and their ranges, so the user needn't state them."""
    return Dim.DYNAMIC if isinstance(dim, str) else Dim.AUTO if isinstance(dim, Dim) else dim


def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> tuple[torch.export.ExportedProgram, list[Argument]]:
    try:
        flat = _Flat(module, args, kwargs, dynamic_shapes)
        examples = tuple(argument.example for argument in flat.arguments)
        hints = (tuple(argument.hints for argument in flat.arguments),) if examples else None
        # Unless it is oblivious, PyTorch takes an example's size of 1 to be fixed.
        oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)
        with warnings.catch_warnings(action="ignore"), oblivious:
            program = _trace(flat, examples, hints)
            return program.run_decompositions(dict(export_decompositions())), flat.arguments
    except PmlangError:
        raise
    except Exception as error:  # of any kind, as the module's own code has run
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch can't export {type(module).__name__}: {reason}") from error


def _trace(flat: _Flat, examples: tuple[Any, ...], hints: Any) -> torch.export.ExportedProgram:
    try:
        with _Replacements():
            return torch.export.export(flat, examples, dynamic_shapes=hints, strict=False)
    except RuntimeError as error:
        if ".numpy()" not in str(error):
            raise
    return torch.export.export(
        flat, examples, dynamic_shapes=hints, strict=True
    )  # which follows NumPy's code


class _Replacements(torch.overrides.TorchFunctionMode):
    """Replaces, while they are traced, the functions that PyTorch would unroll or disguise."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.higher_order.cond:
            condition, *branches, operands = args
            return pytree.tree_map(
                partial(torch.where, condition), *(branch(*operands) for branch in branches)
            )
        if recurrent.is_layer(function, args):
            return recurrent.layers(function, *args)
        if (
            function is functional.instance_norm
            and kwargs["use_input_stats"]
            and kwargs["running_mean"] is None
        ):
            (x,) = args
            return functional.group_norm(x, x.shape[1], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        return function(*args, **kwargs or {})


class _Flat(torch.nn.Module):
    def __init__(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
    ) -> None:
        super().__init__()
        self.root = module
        signature = inspect.signature(module.forward)
        positional = signature.bind_partial(*args).arguments
        given = {**positional, **kwargs}
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection, or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        if not isinstance(dynamic_shapes, Mapping):
            order = dict.fromkeys([*(name for name in signature.parameters if name in given), *given])
            dynamic_shapes = dict(zip(order, dynamic_shapes or ()))
        for name in sorted(dynamic_shapes.keys() - given.keys()):
            raise UnknownNameError.among(name, given, "the example has no argument")

        def call_with(change: Callable[[Argument], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
            new = {name: _mapped(change, name, x, dynamic_shapes.get(name)) for name, x in given.items()}
            bound = inspect.BoundArguments(signature, {name: new[name] for name in positional})
            return bound.args, {name: new[name] for name in kwargs}

        self.call_with = call_with
        self.arguments: list[Argument] = []
        call_with(self._note)

    def _note(self, argument: Argument) -> Any:
        """Each tensor is its own and contiguous, as a feed will be, whatever the examples share."""
        x = argument.example
        own = x.detach().clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x
        self.arguments.append(argument._replace(example=own))
        return x

    def forward(self, *inputs: Any) -> list[Any]:
        remaining = iter(inputs)
        args, kwargs = self.call_with(lambda _: next(remaining))
        results = [x for x in pytree.tree_leaves(self.root(*args, **kwargs)) if x is not None]
        results = pytree.tree_leaves([caches.unpacked(x) for x in results])
        for result in results:
            if not isinstance(result, Tensor | Symbolic | int | float):
                raise UnsupportedError(f"a graph's results are tensors, not a {type(result).__name__}")
        return results


def _mapped(change: Callable[[Argument], Any], name: str, value: Any, freed: Any) -> Any:
    """An argument with its tensors changed. Axes that are freed for a container are so for all of them."""
    if isinstance(value, Tensor) or (type(value) is int and freed is not None):
        return change(Argument(name, value, freed))
    contents = caches.unpacked(value)
    children, structure = pytree.tree_flatten_with_path(contents, lambda x: x is not contents)
    if structure.is_leaf():
        return value
    changed = []
    for position, ((key,), child) in enumerate(children):
        (label,) = dataclasses.astuple(key)  # an index, a key or an attribute's name
        own = freed[position] if isinstance(freed, Sequence) else freed
        if isinstance(freed, Mapping) and not all(isinstance(axis, int) for axis in freed):
            own = freed.get(label)
        changed.append(_mapped(change, f"{name}_{label}", child, own))
    rebuilt = pytree.tree_unflatten(changed, structure)
    return rebuilt if contents is value else caches.packed(value, rebuilt)
