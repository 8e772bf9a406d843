"""What the arguments name: the graph of a MODEL, with the sizes of --shape and the feeds of --input."""

from __future__ import annotations

import os
import re
import runpy
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

import pmlang as pm
from pmlang.cli import guard
from pmlang.cli.arrays import read_feeds
from pmlang.cli.options import ModelOptions
from pmlang.errors import (
    FileFormatError,
    GraphError,
    PmlangError,
    ShapeError,
    Source,
    UnknownNameError,
    UnsupportedError,
    advising,
)
from pmlang.ir import Role
from pmlang.lang.node import Node
from pmlang.lang.variables import placeholder
from pmlang.passes.lowering import LoweredGraph, as_ordinary

_FOR_PYTORCH = "export the model as ONNX, or give FILE.py:NAME for a function that calls pm.from_pytorch"
_SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?")


class OpenedModel(NamedTuple):
    graph: Node
    shapes: dict[str, Any]
    feeds: dict[str, Any]
    built_in: Collection[str] = ()  # the inputs whose values decided an import, which the graph then lacks

    def sizes(self) -> dict[str, Any]:
        """Those of --shape, with the shapes of the fed arrays and the fed numbers that are sizes."""
        arrays = {name: np.shape(value) for name, value in self.feeds.items() if np.ndim(value)}
        if len(arrays) == len(self.feeds) or isinstance(self.graph, LoweredGraph):
            return arrays | self.shapes
        static = pm.to_program(self.graph, feeds=self.feeds, shapes=self.shapes).static
        numbers = [name for name in static if name in self.feeds and name not in arrays]
        return {name: np.asarray(self.feeds[name]).item() for name in numbers} | arrays | self.shapes


def open_model(options: ModelOptions) -> OpenedModel:
    return open_models([options.name], options.shapes or (), options.inputs or ())[options.name]


def open_models(
    models: Sequence[str], shape_options: Sequence[str], input_options: Sequence[str]
) -> dict[str, OpenedModel]:
    """Each model by its name, with those of the sizes and feeds that aren't for the others alone."""
    shapes: dict[str, Any] = dict(
        _shape(part) for option in shape_options for part in re.split(r",(?=[^,=]*=)", option)
    )
    opened = {model: _open(model, shapes, input_options) for model in dict.fromkeys(models)}
    variables = {name: variables_of(model.graph) for name, model in opened.items()}
    known = {name: node for nodes in variables.values() for name, node in nodes.items()}
    for name, value in shapes.items():
        if name not in known:
            raise UnknownNameError.among(name, known, "--shape: there is no size or variable")
        if len(value) > 1 and known[name].kind == "parameter":
            raise ShapeError(f"--shape: '{name}' is a size, so it takes one number")
        shapes[name] = value[0] if len(value) == 1 and not known[name].dims else value
    taken = {*known, *(name for model in opened.values() for name in model.built_in)}
    for name, model in opened.items():
        others = taken - variables[name].keys()
        opened[name] = model._replace(shapes=_without(shapes, others), feeds=_without(model.feeds, others))
    return opened


def _without(values: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _shape(option: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = option.rpartition("=")
    if not name or not re.fullmatch(r"[(\[]? *\d+( *[x,] *\d+)*[, ]*[)\]]?", sizes):
        raise ShapeError(f"--shape takes NAME=N, or NAME=2x3 for a variable, not '{option}'")
    return name.strip(), tuple(map(int, re.findall(r"\d+", sizes)))


def _open(model: str, shapes: dict[str, Any], input_options: Sequence[str]) -> OpenedModel:
    path = Path(os.path.expanduser(model))
    if path.suffix.lower() != ".onnx":
        graph = _graph(model, path)
        return OpenedModel(graph, shapes, read_feeds(inputs_of(graph), input_options))
    from pmlang.frontends.onnx import from_onnx_as_needed, reading

    opened = reading.read_model(path)
    source = opened.proto
    for weights in reading.external_files(source, path) if guard.is_watching() else ():
        guard.note_read(weights)
    initializers = {tensor.name for tensor in source.graph.initializer}
    inputs = [info.name for info in source.graph.input if info.name not in initializers]
    feeds = read_feeds(inputs, input_options)
    graph, built_in = from_onnx_as_needed(opened, shapes, feeds)
    return OpenedModel(graph, shapes, feeds, built_in)


def _graph(model: str, path: Path) -> Node:
    if script := _SCRIPT.fullmatch(model):
        with _as_a_module(), _noting_safetensors():
            return _from_script(Path(os.path.expanduser(script[1])), script[2])
    if path.suffix.lower() == ".srdfg":
        return pm.pb_load(path)
    if path.suffix.lower() == ".json":
        from pmlang.backends.tabla import read_graph

        return read_graph(path)
    if path.suffix.lower() in (".pt", ".pth"):
        raise FileFormatError(f"{path} is a PyTorch pickle, and opening one runs its code; {_FOR_PYTORCH}")
    if path.suffix.lower() == ".safetensors":
        raise FileFormatError(
            f"{path} holds weights, and no network. Give FILE.py:NAME for a function that returns one,"
            " such as pm.models.resnet18(weights=path)"
        )
    if not path.suffix and model in pm.models.BUILT_IN:
        return pm.models.BUILT_IN[model]()
    if model and path.is_dir():
        return _from_folder(path)
    if path.name == "graph.mlir":
        return pm.from_lattice(path.parent)
    problem = "is not a model" if path.exists() else "is not there"
    if not path.exists() and re.fullmatch(r"[\w-]+/[\w.-]+", model):
        problem += ", and pmlang downloads nothing"
    forms = "an .onnx or .srdfg file, a lattice or Llama folder, FILE.py:NAME"
    raise FileFormatError(f"'{model}' {problem}; give {forms}, or one of {', '.join(pm.models.BUILT_IN)}")


def _from_folder(folder: Path) -> Node:
    if (folder / "graph.mlir").exists():
        return pm.from_lattice(folder)
    exported = next(iter(sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])), None)
    instead = f"give its ONNX file, such as {exported}" if exported else _FOR_PYTORCH
    if not (folder / "config.json").exists():
        raise FileFormatError(f"{folder} has no graph.mlir of lattice's, and no config.json; {instead}")
    try:
        return pm.models.llama(folder)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error.message}. For another kind of model, {instead}") from None


@contextmanager
def _as_a_module() -> Iterator[None]:
    """The user's program doesn't see our arguments, and what it prints doesn't mix with our JSON."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        with redirect_stdout(sys.stderr), advising(for_command_line=False):
            yield
    finally:
        sys.argv = arguments


@contextmanager
def _noting_safetensors() -> Iterator[None]:
    """That library opens files in native code, where the guard can't see a script read its weights."""
    safe_open = safetensors.safe_open

    def noting(filename: Any, *arguments: Any, **settings: Any) -> Any:
        guard.note_read(filename)
        return safe_open(filename, *arguments, **settings)

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()) if guard.is_watching() else ():
            if name.startswith("safetensors") and vars(module).get("safe_open") is safe_open:
                stack.callback(setattr, module, "safe_open", safe_open)
                vars(module)["safe_open"] = noting
        yield


def _from_script(path: Path, name: str | None) -> Node:
    """A graph, or a function that makes one, in the user's own program."""
    path.stat()
    sys.path.insert(0, str(path.absolute().parent))
    try:
        names = runpy.run_path(str(path))
        graphs = [
            key
            for key, value in names.items()
            if isinstance(value, Node) and value.graph is None and value.nodes
        ]
        if name is None and len(graphs) != 1:
            made = [key for key, value in names.items() if getattr(value, "__module__", "") == "<run_path>"]
            choices = f" ({', '.join(graphs + made)})" if graphs or made else ""
            message = f"{path} defines {len(graphs)} graphs; name one, or a function, as in {path}:NAME"
            raise GraphError(message + choices)
        if name is not None and name not in names:
            raise UnknownNameError.among(name, names, f"{path} has nothing")
        found = names[name or graphs[0]]
        graph = found() if callable(found) and not isinstance(found, Node) else found
    except PmlangError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        raise GraphError(
            f"{type(error).__name__}: {error}", Source(str(path), lines[-1] or 0) if lines else None
        ) from None
    if not isinstance(graph, Node):
        raise GraphError(f"'{name}' in {path} gives {type(graph).__name__}, not a graph")
    return graph


def variables_of(graph: Node) -> dict[str, placeholder]:
    if isinstance(graph, LoweredGraph):
        return graph.whole_variables()
    return {name: node for name, node in graph.nodes.items() if isinstance(node, placeholder)}


def inputs_of(graph: Node) -> list[str]:
    """The names of those that have no default."""
    variables = variables_of(graph)
    return [name for name, node in variables.items() if node.kind == "input" and node.default is None]


def random_feeds(graph: Node, given: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Values for what isn't given. Integers are 0, which is a valid subscript of anything."""
    ordinary, outputs = as_ordinary(graph)
    binding, rng = pm.to_program(ordinary, outputs, given, shapes), np.random.default_rng(0)
    return {
        tensor.name: 0.5 if role is Role.SCALAR else rng.random(tensor.shape).astype(tensor.dtype)
        for tensor, role in binding.program.inputs.items()
        if tensor.name not in given and tensor.name not in binding.defaults
    }
