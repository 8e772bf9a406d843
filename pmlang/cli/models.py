"""Finding the graph that a MODEL argument names, and the sizes that --shape gives it."""

from __future__ import annotations

import os
import re
import runpy
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

import pmlang as pm
from pmlang.cli import guard
from pmlang.cli.data import inputs_of, read_feeds, variables_of
from pmlang.cli.options import ModelOptions
from pmlang.errors import (
    FileFormatError,
    GraphError,
    PmlangError,
    ShapeError,
    Source,
    UnknownNameError,
    advising,
)
from pmlang.lang.node import Node
from pmlang.passes.lowering import LoweredGraph

_SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?")


class OpenedModel(NamedTuple):
    graph: Node
    shapes: dict[str, Any]
    feeds: dict[str, Any]
    built_in: Collection[
        str
    ] = ()  # the inputs whose values decided an import, and that the graph no longer has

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
    known = {name: node for own in variables.values() for name, node in own.items()}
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

    source = reading.read_model(path)
    for weights in reading.external_files(source, path) if guard.is_watching() else ():
        guard.note_read(weights)
    initializers = {tensor.name for tensor in source.graph.initializer}
    inputs = [info.name for info in source.graph.input if info.name not in initializers]
    feeds = read_feeds(inputs, input_options)
    graph, built_in = from_onnx_as_needed(source, path, shapes, feeds)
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
        raise FileFormatError(
            f"{path} is a PyTorch pickle, and opening one runs its code. Export the model as ONNX,"
            " or give FILE.py:NAME for a function that calls pm.from_pytorch"
        )
    if path.suffix.lower() == ".safetensors":
        raise FileFormatError(
            f"{path} holds weights, and no network. Give FILE.py:NAME for a function that returns one,"
            " such as pm.models.resnet18(weights=path)"
        )
    if not path.suffix and model in pm.models.BUILT_IN:
        return pm.models.BUILT_IN[model]()
    if (model and path.is_dir()) or path.name == "graph.mlir":
        return pm.from_lattice(path if path.is_dir() else path.parent)
    forms = (
        f"an .onnx or .srdfg file, a lattice folder, FILE.py:NAME, or one of {', '.join(pm.models.BUILT_IN)}"
    )
    raise FileFormatError(f"'{model}' {'is not a model' if path.exists() else 'is not there'}; give {forms}")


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
            own = [key for key, value in names.items() if getattr(value, "__module__", "") == "<run_path>"]
            choices = f" ({', '.join(graphs + own)})" if graphs or own else ""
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
