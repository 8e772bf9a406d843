"""Arrays in and out of options and files: --input, --calibrate and the results."""

from __future__ import annotations

import ast
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from pmlang.errors import (
    FeedError,
    FileFormatError,
)
from pmlang.files import replacing, write_atomically
from pmlang.ir.dtypes import FLOAT32, Array, is_bfloat16, kind_of
from pmlang.safetensors_file import read_safetensors

_RESULT_SUFFIXES = (".npz", ".safetensors")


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
                plain = array.astype(FLOAT32) if is_bfloat16(array.dtype) else array  # which .npy can't name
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
