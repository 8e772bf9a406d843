"""A module as a graph of ATen operators, which takes and gives flat lists."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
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
from pmlang.frontends.aten.calls import Symbolic
from pmlang.frontends.aten.decompositions import export_decompositions, grouped_product
from pmlang.frontends.aten.layers import TRAINING_ADVICE
from pmlang.lang.structure import uncollected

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


@uncollected()
def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> tuple[torch.export.ExportedProgram, list[Argument]]:
    arguments: list[Argument] = []
    try:
        flat = _Flat(module, args, kwargs, dynamic_shapes)
        arguments = flat.arguments
        examples = tuple(argument.example for argument in arguments)
        hints = (tuple(argument.hints for argument in arguments),) if examples else None
        # Unless it is oblivious, PyTorch takes an example's size of 1 to be fixed.
        oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)
        with warnings.catch_warnings(action="ignore"), oblivious:
            program = _trace(flat, examples, hints)
            program.example_inputs = None  # with them, PyTorch 2.9 adds checks that fail on nested arguments
            return program.run_decompositions(dict(export_decompositions())), arguments
    except PmlangError:
        raise
    except Exception as error:  # of any kind, as the module's own code has run
        reason = _reason(str(error), arguments)
        raise UnsupportedError(f"PyTorch can't export {type(module).__name__}: {reason}") from error


def _reason(message: str, arguments: Sequence[Argument]) -> str:
    """PyTorch's own, unless that names a size by its place among the flattened arguments."""
    fixed = re.search(r"\['inputs'\]\[(\d+)\]\.size\(\)\[(\d+)\] as dynamic but your code special", message)
    if not fixed:
        return message.strip().partition("\n")[0]
    name = arguments[int(fixed[1])].size_name(int(fixed[2]))
    return f"it needs the value of the size '{name}', as a Python loop does; leave that out of dynamic_shapes"


def _trace(flat: _Flat, examples: tuple[Any, ...], hints: Any) -> torch.export.ExportedProgram:
    try:
        with _Replacements():
            return torch.export.export(flat, examples, dynamic_shapes=hints, strict=False)
    except RuntimeError as error:
        if ".numpy()" not in str(error):
            raise
    return torch.export.export(flat, examples, dynamic_shapes=hints, strict=True)  # it follows NumPy's code


class _Replacements(torch.overrides.TorchFunctionMode):
    """Replaces, while they are traced, the functions that PyTorch would unroll or disguise."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.higher_order.cond:
            condition, *branches, operands = args
            return pytree.tree_map(
                partial(torch.where, condition), *(branch(*operands) for branch in branches)
            )
        if getattr(function, "__name__", None) in ("_grouped_mm", "grouped_mm_fallback"):
            return grouped_product(*args, **kwargs or {})
        if _is_recurrent(function, args):
            return _recurrent_layers(function, *args)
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
        copy = x.detach().clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x
        self.arguments.append(argument._replace(example=copy))
        return x

    def _equate_namesakes(self, inputs: Sequence[Any]) -> None:
        """With one symbol for the sizes of one name, PyTorch's caches serve every layer after the first."""
        first: dict[tuple[str, int], Any] = {}
        for argument, x in zip(self.arguments, inputs):
            for axis in argument.free_axes if isinstance(x, Tensor) else ():
                key = argument.size_name(axis), argument.example.shape[axis]
                torch._check(first.setdefault(key, x.shape[axis]) == x.shape[axis])

    def forward(self, *inputs: Any) -> list[Any]:
        self._equate_namesakes(inputs)
        remaining = iter(inputs)
        args, kwargs = self.call_with(lambda _: next(remaining))
        results = [x for x in pytree.tree_leaves(self.root(*args, **kwargs)) if x is not None]
        results = pytree.tree_leaves([_cache_tensors(x) for x in results])
        for result in results:
            if not isinstance(result, Tensor | Symbolic | int | float):
                raise UnsupportedError(f"a graph's results are tensors, not a {type(result).__name__}")
        return results


def _mapped(change: Callable[[Argument], Any], name: str, value: Any, freed: Any) -> Any:
    """An argument with its tensors changed. Axes that are freed for a container are so for all of them."""
    if isinstance(value, Tensor) or (type(value) is int and freed is not None):
        return change(Argument(name, value, freed))
    contents = _cache_tensors(value)
    children, structure = pytree.tree_flatten_with_path(contents, lambda x: x is not contents)
    if structure.is_leaf():
        return value
    changed = []
    for position, ((key,), child) in enumerate(children):
        (label,) = dataclasses.astuple(key)  # an index, a key or an attribute's name
        child_freed = freed[position] if isinstance(freed, Sequence) else freed
        if isinstance(freed, Mapping) and not all(isinstance(axis, int) for axis in freed):
            child_freed = freed.get(label)
        changed.append(_mapped(change, f"{name}_{label}", child, child_freed))
    rebuilt = pytree.tree_unflatten(changed, structure)
    return rebuilt if contents is value else _cache_like(value, rebuilt)


_HALVES = ("self_attention_cache", "cross_attention_cache")
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def _is_a(value: Any, name: str) -> bool:
    return type(value) is getattr(sys.modules.get("transformers.cache_utils"), name, None)


def _cache_tensors(value: Any) -> Any:
    """The tensors of a key/value cache of `transformers`. Any other value stays."""
    if _is_a(value, "EncoderDecoderCache"):
        return {half.partition("_")[0]: _cache_tensors(getattr(value, half)) for half in _HALVES}
    if not _is_a(value, "DynamicCache"):
        return value
    for layer in value.layers:
        if not any(_is_a(layer, name) for name in _LAYERS):
            raise UnsupportedError(f"pmlang can't pass a cache that has a {type(layer).__name__}")
    return [{"keys": layer.keys, "values": layer.values} for layer in value.layers if layer.keys is not None]


def _cache_like(example: Any, contents: Any) -> Any:
    """A cache like the example. It keeps every position, and leaves sliding windows to the model's masks."""
    if _is_a(example, "EncoderDecoderCache"):
        return type(example)(
            *(_cache_like(getattr(example, half), part) for half, part in zip(_HALVES, contents.values()))
        )
    if any(
        layer.get_seq_length() != held["keys"].shape[-2]
        for layer, held in zip(example.layers, _cache_tensors(example))
    ):
        raise UnsupportedError("the example's cache has dropped positions; give one shorter than its window")
    return type(example)([(layer["keys"], layer["values"]) for layer in contents])


# For each of the library's gates, its place among PyTorch's.
_GATES = {torch.lstm: (0, 3, 1, 2), torch.gru: (1, 0, 2), torch.rnn_tanh: (0,), torch.rnn_relu: (0,)}

torch.library.define(
    "pmlang::recurrent",
    "(str kind, Tensor x, Tensor w, Tensor r, Tensor? bias, Tensor[] states, bool reverse) -> Tensor[]",
)


@torch.library.register_fake("pmlang::recurrent")
def _results(kind: str, x: Tensor, w: Any, r: Any, bias: Any, states: list[Tensor], reverse: bool) -> Any:
    return [
        x.new_empty(shape) for shape in [(x.shape[0], *states[0].shape), *(state.shape for state in states)]
    ]


def _is_recurrent(function: Any, args: Sequence[Any]) -> bool:
    """An LSTM with projections, whose states differ in size, is left to PyTorch."""
    if function not in _GATES:
        return False
    if not isinstance(args[3], bool):
        raise UnsupportedError("pmlang's recurrent layers take no PackedSequence")
    return function is not torch.lstm or args[1][0].shape[-1] == args[1][1].shape[-1]


def _recurrent_layers(
    function: Any,
    x: Tensor,
    first: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Each direction of each layer is one operator. PyTorch would trace every step."""

    def reordered(weight: Tensor) -> Tensor:
        gates = weight.chunk(len(_GATES[function]))
        return torch.cat([gates[place] for place in _GATES[function]])

    if dropout and is_training and count > 1:
        raise UnsupportedError(f"pmlang's recurrent layers have no dropout; {TRAINING_ADVICE}")
    directions, last = 1 + is_bidirectional, []
    per_direction = len(weights) // (count * directions)
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(count):
        sequences = []
        for direction in range(directions):
            number = layer * directions + direction
            w, r, *biases = map(reordered, weights[number * per_direction :][: 4 if has_biases else 2])
            states = [state[number] for state in (first if function is torch.lstm else [first])]
            bias = torch.cat(biases) if biases else None
            y, *states = torch.ops.pmlang.recurrent(function.__name__, x, w, r, bias, states, bool(direction))
            sequences.append(y)
            last.append(states)
        x = torch.cat(sequences, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last))
