"""What the arguments name: the graph of a MODEL, the sizes of --shape, and arrays in and out of files."""

from __future__ import annotations

import ast
import os
import re
import runpy
import sys
import traceback
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

import pmlang as pm
from pmlang.cli import guard
from pmlang.cli.options import ModelOptions
from pmlang.errors import (
    FeedError,
    FileFormatError,
    GraphError,
    PmlangError,
    ShapeError,
    Source,
    UnknownNameError,
    UnsupportedError,
    advising,
)
from pmlang.files import replacing, write_atomically
from pmlang.ir import Role
from pmlang.ir.dtypes import BFLOAT16, FLOAT32, Array, kind_of
from pmlang.lang.node import Node
from pmlang.lang.variables import placeholder
from pmlang.passes.lowering import LoweredGraph, as_ordinary
from pmlang.safetensors_file import read_safetensors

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


_RESULT_SUFFIXES = (".npz", ".safetensors")


def variables_of(graph: Node) -> dict[str, placeholder]:
    if isinstance(graph, LoweredGraph):
        return graph.whole_variables()
    return {name: node for name, node in graph.nodes.items() if isinstance(node, placeholder)}


def inputs_of(graph: Node) -> list[str]:
    """The names of those that have no default."""
    variables = variables_of(graph)
    return [name for name, node in variables.items() if node.kind == "input" and node.default is None]


def read_feeds(inputs: Sequence[str], options: Sequence[str]) -> dict[str, Any]:
    """The values that --input options give. An array without a name is for the only one of `inputs`."""
    feeds: dict[str, Any] = {}
    for option in options:
        for name, value in _read_option(inputs, option).items():
            if name in feeds:
                raise FeedError(f"'{name}' is given a value twice")
            feeds[name] = value
    return feeds


def read_samples(inputs: Sequence[str], options: Sequence[str]) -> list[dict[str, Any]]:
    """The feeds that --calibrate options give. A name that comes again starts another sample."""
    samples: list[dict[str, Any]] = []
    for option in options:
        values = _read_option(inputs, option)
        if samples and samples[-1].keys().isdisjoint(values):
            samples[-1] |= values
        else:
            samples.append(values)
    return samples


def _read_option(inputs: Sequence[str], option: str) -> dict[str, Any]:
    name, equals, text = ("", "", option) if os.path.isfile(option) else option.partition("=")
    if equals and not text.strip():
        raise FeedError(f"'{option}' needs a file or a number after its '='")
    if equals and (numbers := _numbers(text)) is not None:
        return {name: numbers}
    path = Path(os.path.expanduser(text if equals else option))
    if equals and text.lstrip().startswith("[") and not os.path.isfile(path):
        raise FeedError(f"'{text}' isn't an array of numbers, such as [1,2] or [[1,2],[3,4]]")
    contents = _read_file(path)
    if isinstance(contents, dict) and not contents:
        raise FeedError(f"{path} holds no arrays")
    if isinstance(contents, np.ndarray):
        return {name if equals else _only_input(inputs, path): contents}
    if not equals:
        is_unnamed = list(contents) == ["arr_0"] and "arr_0" not in inputs  # np.savez(path, array)
        return {_only_input(inputs, path): contents["arr_0"]} if is_unnamed else contents
    if name not in contents and len(contents) != 1:
        raise FeedError(f"{path} has no array named '{name}'; it has {', '.join(contents)}")
    return {name: contents[name] if name in contents else next(iter(contents.values()))}


def _numbers(text: str) -> Any:
    """A number, an array written out as in [1, 2] or [1 2], or else None."""
    if re.fullmatch(r"[-+\d. ]+(,[-+\d. ]+)+", text):
        raise FeedError(f"'{text}' could be one number or several: write 1.5, or [1,5] for an array")
    if text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        value = ast.literal_eval(re.sub(r"(?<=[\d.\]])\s+(?=[-\d.\[])", ",", text.strip()))
        if isinstance(value, bool | int | float):
            return value
        if isinstance(value, list) and kind_of((array := np.array(value)).dtype) in "biuf":
            return array
    with suppress(ValueError):
        return float(text)  # inf and nan
    return None


def _only_input(inputs: Sequence[str], path: Path) -> str:
    if len(inputs) != 1:
        listed = ", ".join(inputs) or "none"
        raise FeedError(f"{path} doesn't say which input it is for ({listed}); give it as NAME={path}")
    return inputs[0]


def _read_file(path: Path) -> Array | dict[str, Array]:
    suffix = path.suffix.lower()
    with open(path, "rb") as stream:
        if suffix not in (".npy", *_RESULT_SUFFIXES):
            raise FileFormatError(f"{path} is not a .npy, .npz or .safetensors file")
        if suffix == ".safetensors":
            return read_safetensors(path)
        try:
            contents = np.load(stream, allow_pickle=False)
            arrays = contents if isinstance(contents, np.ndarray) else dict(contents)
        except Exception as error:  # NumPy and zipfile have many ways to say that a file is damaged
            is_pickle = "pickle" in str(error)
            problem = "it doesn't hold plain arrays of numbers" if is_pickle else str(error)
            raise FileFormatError(f"{path} can't be read: {problem}") from None
    for name, array in arrays.items() if isinstance(arrays, dict) else [(path.name, arrays)]:
        if not isinstance(array, np.ndarray):
            raise FileFormatError(f"{path} is a zip file, but '{name}' in it isn't an array")
        if kind_of(array.dtype) not in "biufc":
            is_raw = array.dtype.kind == "V" and not array.dtype.names
            advice = "; save bfloat16 and float8 arrays as .safetensors" * is_raw
            raise FileFormatError(f"in {path}, '{name}' holds {array.dtype}, not plain numbers{advice}")
    return arrays


def check_results_path(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in _RESULT_SUFFIXES:
        raise FileFormatError(f"results are written as .npz or .safetensors, and {path} is neither")


def write_results(path: Path, results: Mapping[str, Array]) -> None:
    arrays = {name: np.asarray(value, order="C") for name, value in results.items()}
    if path.suffix.lower() == ".safetensors":
        try:
            contents = safetensors.numpy.save(arrays)
        except safetensors.SafetensorError as error:
            raise FileFormatError(f"{path} can't hold these results, but an .npz file can: {error}") from None
        write_atomically(path, contents)
        return
    # np.savez takes names as keywords, so it can't write an output called "file".
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                plain = array.astype(FLOAT32) if array.dtype == BFLOAT16 else array  # which .npy can't name
                np.lib.format.write_array(member, plain, allow_pickle=False)


def report_results(results: Mapping[str, Array], path: Path | None) -> str:
    """Write the results if there is a path, and describe them."""
    if path is not None:
        write_results(path, results)
    lines = []
    for name, value in results.items():
        array = np.asarray(value)
        lines.append(f"{name}: {array.dtype}{list(array.shape)}")
        lines += [] if path else [np.array2string(array, threshold=40, precision=6)]
    return "\n".join(lines + ([f"Wrote {path}"] if path else []))


def random_feeds(graph: Node, given: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Values for what isn't given. Integers are 0, which is a valid subscript of anything."""
    ordinary, outputs = as_ordinary(graph)
    binding, rng = pm.to_program(ordinary, outputs, given, shapes), np.random.default_rng(0)
    return {
        tensor.name: 0.5 if role is Role.SCALAR else rng.random(tensor.shape).astype(tensor.dtype)
        for tensor, role in binding.program.inputs.items()
        if tensor.name not in given and tensor.name not in binding.defaults
    }
