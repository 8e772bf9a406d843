"""The commands and their options. Each imports what it needs when it runs, so that help is quick."""

import io
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from pmlang.cli.guard import GuardedTyper, Written
from pmlang.cli.options import (
    Accelerator,
    AcceleratorOptions,
    Arch,
    AsJson,
    Config,
    DType,
    EnergyTable,
    Examples,
    Inputs,
    Level,
    MapperOptions,
    MappingFile,
    Model,
    ModelOptions,
    Models,
    Objective,
    OptionalModel,
    Results,
    Samples,
    Shapes,
    Target,
    Tolerance,
    Widths,
    image_files,
    target_option,
)
from pmlang.errors import MissingValueError, PmlangError, advising

app = GuardedTyper(
    help="Run a formula or a network, look at it, store it, or compile it for an accelerator.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"pmlang {version('pmlang')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    model: Model,
    inputs: Inputs = None,
    shape: Shapes = None,
    target: Target = "auto",
    dtype: DType = None,
    fetch: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A node to give in place of the outputs, such as a state."),
    ] = None,
    output: Results = None,
) -> None:
    """Run a model on some inputs."""
    from pmlang.cli import commands

    commands.run(ModelOptions(model, shape, inputs), fetch, target, dtype, output)


@app.command()
def convert(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .srdfg or .mlir file to write."), Written()
    ],
    shape: Shapes = None,
    inputs: Examples = None,
    lower: Annotated[bool, typer.Option("--lower", help="Store it as scalar operations.")] = False,
) -> None:
    """Store a model as an .srdfg file, or export it as MLIR."""
    from pmlang.cli import commands

    commands.convert(ModelOptions(model, shape, inputs), lower, output)


@app.command()
def compile(
    model: Model,
    target: Annotated[str, target_option("What to compile for.", "genesys", "tabla", "gpu", "cpu")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write."), Written()],
    config: Config = None,
    emit: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="GeneSys: json, json_no_ops, string_final, binary or decimal. TABLA: json or text."
            " By default, JSON for a .json file and the listing for any other.",
        ),
    ] = None,
    calibrate: Samples = None,
    tolerance: Tolerance = None,
    shape: Shapes = None,
    inputs: Examples = None,
    image: Annotated[
        Path | None,
        typer.Option(help="GeneSys: also write the memory image, and its map as IMAGE.json."),
        Written(image_files),
    ] = None,
) -> None:
    """Write an accelerator's program, or the source of the GPU or CPU kernels."""
    from pmlang.cli import accelerators, commands

    if target not in tuple(Accelerator):
        unwanted: dict[str, object] = {"--config": config, "--emit": emit, "--image": image}
        unwanted |= {"--calibrate": calibrate, "--tolerance": tolerance}
        for option, value in unwanted.items():
            if value:
                raise typer.BadParameter(f"it is for accelerators, not for the {target}", param_hint=option)
        commands.write_kernels(ModelOptions(model, shape, inputs), target, output)
    else:
        accelerator = AcceleratorOptions(target, config, calibrate, tolerance)
        accelerators.write_program(ModelOptions(model, shape, inputs), accelerator, emit, output, image)


@app.command()
def simulate(
    model: Model,
    target: Annotated[Accelerator | None, typer.Option(help="The accelerator; by default GeneSys.")] = None,
    config: Config = None,
    arch: Arch = None,
    mapping: MappingFile = None,
    objective: Objective = None,
    bits: Widths = None,
    energy_table: EnergyTable = None,
    calibrate: Samples = None,
    tolerance: Tolerance = None,
    inputs: Inputs = None,
    shape: Shapes = None,
    output: Results = None,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(help="Write a page of charts."), Written()] = None,
    rtl: Annotated[
        bool, typer.Option("--rtl", help="GeneSys: run on the generated hardware, under Verilator.")
    ] = False,
    waveform: Annotated[Path | None, typer.Option(help="With --rtl, write a .vcd file."), Written()] = None,
) -> None:
    """Compile a model for an accelerator, and execute the program. With no input, only time it."""
    from pmlang.cli import accelerators

    others = {"--target": target, "--config": config, "--calibrate": calibrate, "--tolerance": tolerance}
    others |= {"--rtl": rtl, "--waveform": waveform}
    mapper = MapperOptions(arch, mapping, objective, bits).checked(others)
    name = "mapper" if mapper else str(target or "genesys")
    accelerator = AcceleratorOptions(name, config, calibrate, tolerance)
    options = ModelOptions(model, shape, inputs)
    accelerators.simulate(options, accelerator, mapper, energy_table, output, as_json, html, rtl, waveform)


def _hardware_files(folder: Path) -> set[Path]:
    return {folder / "genesys_top.v", *folder.glob("genesys_*.v"), *folder.glob("bench/*.*")}


@app.command()
def rtl(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder to write."), Written(_hardware_files)
    ],
    model: OptionalModel = None,
    config: Config = None,
    calibrate: Samples = None,
    tolerance: Tolerance = None,
    inputs: Inputs = None,
    shape: Shapes = None,
) -> None:
    """Write a GeneSys design as Verilog. With a model, add a test bench that runs and checks it."""
    from pmlang.cli import accelerators

    if model is None and (calibrate or inputs or shape):
        raise typer.BadParameter("--calibrate, --input and --shape are for a model, and none is given")
    options = None if model is None else ModelOptions(model, shape, inputs)
    accelerators.write_hardware(options, AcceleratorOptions("genesys", config, calibrate, tolerance), output)


@app.command()
def explore(
    models: Models,
    vary: Annotated[
        list[str],
        typer.Option(
            metavar="KEY=V1,V2,...",
            help="A config key and its values. Repeat for a grid. A:B=1:2,3:4 varies two keys together.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="The .csv file. A sweep that was stopped resumes from it."),
        Written(is_resumed=True),
    ],
    config: Config = None,
    target: Annotated[
        Accelerator | None, typer.Option(help="By default, the accelerator that has these keys.")
    ] = None,
    arch: Arch = None,
    mapping: MappingFile = None,
    objective: Objective = None,
    bits: Widths = None,
    energy_table: EnergyTable = None,
    shape: Shapes = None,
    inputs: Examples = None,
    pareto: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMNS",
            help="What to trade off. By default cycles, area, energy, and the keys that area ignores.",
        ),
    ] = None,
    constraint: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN<=N", help="Keep designs off the front unless, say, 'area_mm2<=10'."),
    ] = None,
    joint: Annotated[bool, typer.Option("--joint", help="Take one front, over the models' totals.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(help="The plot. By default, OUTPUT.pareto.svg."),
        Written(default=lambda options: options["output"].parent / f"{options['output'].stem}.pareto.svg"),
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. By default, one a core.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster at this address.")
    ] = None,
) -> None:
    """Time models over a grid of accelerator designs."""
    from pmlang.cli import accelerators

    assert plot is not None
    options = MapperOptions(arch, mapping, objective, bits).checked({"--target": target, "--config": config})
    options |= {"config": config, "target": target and target.value, "energy_table": energy_table}
    options |= {"pareto": pareto, "constraints": constraint or (), "joint": joint}
    options |= {"jobs": jobs, "scheduler": scheduler}
    accelerators.sweep(models, vary, shape or [], inputs or [], output, plot, options)


@app.command()
def show(
    model: Model,
    level: Annotated[
        Level, typer.Option(help="As written, as statements, as the CPU's loops, as scalars, or as counts.")
    ] = Level.graph,
    shape: Shapes = None,
    inputs: Examples = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Draw it as .svg, .png, .pdf or .dot, or list it in a text file."
        ),
        Written(),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print or draw a model."""
    from pmlang.cli import commands

    commands.show(ModelOptions(model, shape, inputs), level.value, as_json, output)


@app.command()
def bench(
    model: Model,
    target: Target = "auto",
    inputs: Inputs = None,
    shape: Shapes = None,
    dtype: DType = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time candidate schedules, and keep the best.")
    ] = False,
    trace: Annotated[Path | None, typer.Option(help="Write a trace that Perfetto opens."), Written()] = None,
) -> None:
    """Time a model and each of its kernels. Inputs that aren't given are random."""
    from pmlang.cli import commands

    commands.bench(ModelOptions(model, shape, inputs), target, dtype, tune, trace)


@app.command()
def gpus() -> None:
    """List this machine's GPUs, best first, each with its target."""
    from pmlang.backends import gpu

    print(
        "\n".join(f"gpu:{place}  {name}" for place, name in enumerate(gpu.gpus())) or "There is no GPU here."
    )


def _explained(error: PmlangError) -> str:
    """In the command line's terms. A fault in an option has no line in a program of the user's."""
    is_option = error.at is not None and Path(error.at.file).parent == Path(typer.__file__).parent
    text = error.message if is_option else str(error)
    if isinstance(error, MissingValueError) and "--" not in error.message:
        return f"{text}\nGive sizes with --shape NAME=N, and values with --input NAME=FILE."
    return text


def execute(arguments: list[str] | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Typer ends quietly on a closed pipe, if that shows up in a command and not at exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with warnings.catch_warnings(), advising(for_command_line=True):
            warnings.showwarning = lambda message, *_: print(f"pmlang: warning: {message}", file=sys.stderr)
            app(arguments, prog_name="pmlang")
    except PmlangError as error:
        sys.exit(f"pmlang: {_explained(error)}")
    except OSError as error:
        sys.exit(f"pmlang: {error.filename}: {error.strerror}" if error.filename else f"pmlang: {error}")
    except MemoryError as error:
        sys.exit(f"pmlang: out of memory: {error}")
