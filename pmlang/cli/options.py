"""The options that several commands share."""

import os
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from pmlang.cli.guard import Read, Written


class ModelOptions(NamedTuple):
    """MODEL, with its --shape and --input options as they were typed."""

    name: str
    shapes: Sequence[str] | None = None
    inputs: Sequence[str] | None = None


class AcceleratorOptions(NamedTuple):
    """--target, --config, --calibrate and --tolerance."""

    target: str
    config: Path | None
    samples: Sequence[str] | None
    tolerance: float | None = None


class MapperOptions(NamedTuple):
    """--arch, --mapping, --objective and --bits."""

    architecture: Path | None = None
    mapping: Path | None = None
    objective: str | None = None
    bits: str | None = None

    def checked(self, others: Mapping[str, Any]) -> dict[str, Any]:
        """As Python arguments. `others` are the options that only GeneSys and TABLA take."""
        for_mapper = {"--mapping": self.mapping, "--objective": self.objective, "--bits": self.bits}
        for option, value in (others if self.architecture else for_mapper).items():
            if value not in (None, False):
                reason = "it doesn't go with --arch" if self.architecture else "it needs --arch"
                raise typer.BadParameter(reason, param_hint=option)
        arguments: dict[str, Any] = {key: value for key, value in self._asdict().items() if value is not None}
        if self.bits is not None:
            if not re.fullmatch(r"\s*[0-9]{1,4}\s*(,\s*[0-9]{1,4}\s*){2}", self.bits):
                raise typer.BadParameter(
                    f"it takes three widths, such as 8,8,16, not '{self.bits}'", param_hint="--bits"
                )
            arguments["bits"] = [int(width) for width in self.bits.split(",")]
        return arguments


def target_option(purpose: str, *names: str) -> Any:
    """A choice among `names`, in which gpu may be followed by a colon and the GPU to use."""

    def check(target: str) -> str:
        if target not in names and not target.startswith("gpu:"):
            raise typer.BadParameter(f"{target!r} is not one of {', '.join(map(repr, names))}.")
        return target

    described = f"{purpose} gpu:NUMBER or gpu:NAME is one of those that `pmlang gpus` lists."
    return typer.Option(metavar=f"[{'|'.join(names)}]", help=described, callback=check)


class Accelerator(StrEnum):
    genesys = "genesys"
    tabla = "tabla"


class Level(StrEnum):
    graph = "graph"
    program = "program"
    loops = "loops"
    scalar = "scalar"
    ops = "ops"


def _model_files(model: str) -> list[Path]:
    return [Path(os.path.expanduser(name)) for name in (model, model.rpartition(":")[0]) if Path(name).suffix]


def _data_files(option: str) -> list[Path]:
    return [Path(os.path.expanduser(option if os.path.isfile(option) else option.split("=", 1)[-1]))]


def image_files(image: Path) -> list[Path]:
    """The memory image, and its map."""
    return [image, Path(f"{image}.json")]


_MODEL_HELP = "An .onnx or .srdfg file, a lattice or Llama folder, FILE.py:NAME, or a name such as resnet18."
_DATA = "[NAME=]FILE"

Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP), Read(_model_files)]
OptionalModel = Annotated[str | None, typer.Argument(metavar="[MODEL]", help=_MODEL_HELP), Read(_model_files)]
Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP), Read(_model_files)]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", "-i", metavar=_DATA, help="A .npy, .npz or .safetensors file, a number, or [1,2,3]."
    ),
    Read(_data_files),
]
Examples = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar=_DATA, help="Example inputs, which give the sizes."),
    Read(_data_files),
]
Samples = Annotated[
    list[str] | None,
    typer.Option("--calibrate", metavar=_DATA, help="Sample inputs, to find int8 scales. Repeat for more."),
    Read(_data_files),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=N", help="A size, or a variable's shape such as x=2x3."),
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        help="With --calibrate, the largest relative error to accept on the samples; by default 0.25."
    ),
]
Config = Annotated[Path | None, typer.Option(help="The accelerator's configuration, as JSON."), Read()]
Arch = Annotated[
    Path | None, typer.Option("--arch", help="An accelerator of your own, as a ZigZag hardware file."), Read()
]
MappingFile = Annotated[
    Path | None,
    typer.Option("--mapping", help="With --arch, limits on the search: a ZigZag mapping file."),
    Read(),
]
Objective = Annotated[
    str | None,
    typer.Option(metavar="[latency|energy|edp]", help="With --arch, what to minimise; by default latency."),
]
Widths = Annotated[
    str | None,
    typer.Option(
        "--bits",
        metavar="A,W,S",
        help="With --arch, the widths of activations, weights and partial sums: 8,8,16.",
    ),
]
EnergyTable = Annotated[
    Path | None,
    typer.Option(help="Prices of operations and memories, in place of the shipped table."),
    Read(),
]
Target = Annotated[str, target_option("Where to run.", "auto", "gpu", "cpu", "reference")]
DType = Annotated[str | None, typer.Option(help="The type of every floating-point array, such as float32.")]
Results = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write the results: .npz or .safetensors."), Written()
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
