"""Finding the graph that a MODEL argument names, and the sizes that --shape gives it."""

from __future__ import annotations

import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import pmlang as pm
from pmlang.cli.data import read_feeds, variables_of
from pmlang.cli.options import ModelOptions
from pmlang.errors import FileFormatError, GraphError, PmlangError, ShapeError, Source, UnknownNameError
from pmlang.lang.node import Node

_SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?")


class OpenedModel(NamedTuple):
    graph: Node
    shapes: dict[str, Any]
    feeds: dict[str, Any]


def open_model(options: ModelOptions) -> OpenedModel:
    graphs, shapes = open_models([options.name], options.shapes or ())
    graph = graphs[options.name]
    return OpenedModel(graph, shapes, read_feeds(graph, options.inputs or ()))


def open_models(
    models: Sequence[str], shape_options: Sequence[str]
) -> tuple[dict[str, Node], dict[str, Any]]:
    """The graphs, and their sizes, each by name."""
    shapes: dict[str, Any] = dict(
        _shape(each) for option in shape_options for each in re.split(r",(?=[^,=]*=)", option)
    )
    graphs = {model: _graph(model, shapes) for model in dict.fromkeys(models)}
    known = {name: node for graph in graphs.values() for name, node in variables_of(graph).items()}
    for name, value in shapes.items():
        if name not in known:
            raise UnknownNameError.among(name, known, "--shape: there is no size or variable")
        if len(value) > 1 and known[name].kind == "parameter":
            raise ShapeError(f"--shape: '{name}' is a size, so it takes one number")
        shapes[name] = value[0] if len(value) == 1 and not known[name].dims else value
    return graphs, shapes


def _shape(option: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = option.rpartition("=")
    if not name or not re.fullmatch(r"[(\[]? *\d+( *[x,] *\d+)*[, ]*[)\]]?", sizes):
        raise ShapeError(f"--shape takes NAME=N, or NAME=2x3 for a variable, not '{option}'")
    return name.strip(), tuple(map(int, re.findall(r"\d+", sizes)))


def _graph(model: str, shapes: dict[str, Any]) -> Node:
    path = Path(model).expanduser()
    if script := _SCRIPT.fullmatch(model):
        with _as_a_module():
            return _from_script(Path(script[1]).expanduser(), script[2])
    if path.suffix.lower() == ".onnx":
        from pmlang.frontends.onnx import from_onnx_as_needed

        return from_onnx_as_needed(path, shapes)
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
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv = arguments


def _from_script(path: Path, name: str | None) -> Node:
    """A graph, or a function that makes one, in the user's own program."""
    path.stat()
    sys.path.insert(0, str(path.parent))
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
