"""The program that users hold, and the steps that compile it: pad, tile and hoist."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.codegen import Compiled, Description
from pmlang.backends.genesys.config import GENESYS_DTYPES, Config, Design, define_genesys, type_bits
from pmlang.backends.genesys.mapping import map_program
from pmlang.backends.genesys.mapping.codelet import Codelet, Operand
from pmlang.backends.genesys.mapping.host import with_host_steps
from pmlang.backends.genesys.mapping.placing import Placing
from pmlang.backends.genesys.rtl.sizes import sizes_of
from pmlang.backends.genesys.rtl.verilator import Rtl, bench_files, save_design, simulate_on_rtl
from pmlang.backends.genesys.simulator.report import Simulation
from pmlang.backends.genesys.simulator.run import Run
from pmlang.backends.genesys.tiling import (
    Overlap,
    best_order,
    best_tile,
    check_tile,
    keep_shared_weights,
    storage_order,
    structure,
)
from pmlang.errors import ConfigError, GraphError, UnknownNameError
from pmlang.files import PathLike, write_atomically
from pmlang.ir import Statement
from pmlang.lang import Node
from pmlang.lang.feeds import find
from pmlang.lang.structure import uncollected
from pmlang.passes.quantize import Network
from pmlang.passes.quantize.accuracy import TOLERANCE
from pmlang.passes.quantize.calibration import Feeds
from pmlang.progress import working

EMIT_KINDS = ("json", "json_no_ops", "string_final", "binary", "decimal", "operations_idx")


class Step(NamedTuple):
    name: str
    function: Callable[..., Codelet]
    level: int
    arguments: Mapping[str, Any]
    is_preproc: bool


class GenesysProgram:
    """A graph for one architecture. `compile` reads the graph, and never changes it."""

    def __init__(
        self, source: Node | Network, hag: Design, metadata: Any = None, mode: str = "inference"
    ) -> None:
        self._source = source
        self.graph = source.graph if isinstance(source, Network) else source
        self.name, self.metadata, self.mode = self.graph.name, metadata, mode
        self.hag = define_genesys(hag)
        self.config = self.hag.config
        self.steps: list[Step] = []
        self.codelets: list[Codelet] = []
        self.answers: dict[Hashable, Any] = {}  # the tiler's, for layers of the same structure
        self.overlaps = False  # whether independent layers may share blocks, which changes their tiles
        self._result: Compiled | None = None

    def add_compilation_step(
        self,
        name: str,
        compilation_fn: Callable[..., Codelet],
        level: int = 0,
        dependencies: Sequence[str] | None = None,
        stage_kwargs: Mapping[str, Any] | None = None,
        insert_idx: int = -1,
        preproc: bool = False,
    ) -> None:
        """Steps run on every layer: the `preproc` ones first, then by level, then in order."""
        if not callable(compilation_fn):
            raise TypeError(f"the step '{name}' must be a function, not {compilation_fn!r}")
        known = [step.name for step in self.steps if not step.is_preproc]
        for dependency in dependencies or ():
            if dependency not in known:
                raise GraphError(
                    f"the step '{name}' depends on '{dependency}', "
                    "which isn't a registered step, or is a preproc one"
                )
        step = Step(name, compilation_fn, level, {} if stage_kwargs is None else stage_kwargs, preproc)
        self.steps.insert(len(self.steps) if insert_idx < 0 else insert_idx, step)

    @working("Compiling for GeneSys")
    def compile(self) -> None:
        """Map, run the steps, then assign addresses and instructions. Untiled layers are tiled at the end."""
        network = self._source if isinstance(self._source, Network) else Network(self._source)
        self._result = None
        self.config = self.hag.config
        self._result = self._compile(network)

    @uncollected()
    def _compile(self, network: Network) -> Compiled:
        quantized = network.quantized(self.config.data_bits)
        placing = Placing(quantized.program, self.config)
        work = map_program(quantized.program, placing)
        self.codelets = [item for item in work if isinstance(item, Codelet)]
        for number, codelet in enumerate(self.codelets, 1):
            codelet.instance_id = number
        keep_shared_weights(self.codelets, placing.static, self.config)
        self._run_steps(network.graph)
        finished = iter(self.codelets)
        work = [item if isinstance(item, Statement) else next(finished) for item in work]
        stretches = with_host_steps(work, quantized.program, placing, quantized.conversions)
        if self.overlaps:
            overlap = Overlap(self.config)
            stretches = [(loop, overlap.applied(items)) for loop, items in stretches]
        compiled = Compiled(network, placing, stretches)
        self.codelets = compiled.codelets
        return compiled

    def _compiled_for(self, feeds: Feeds) -> Compiled:
        """Scales follow from the weights, so other weights than the graph's take another compilation."""
        compiled = self._compiled
        network = compiled.network.with_weights(compiled.network.arrays(feeds))
        try:
            return compiled if network is compiled.network else self._compile(network)
        finally:
            self.codelets = compiled.codelets

    def _fed(self, feeds: Feeds) -> Run:
        """A run that is ready for its first block."""
        run = Run(self._compiled_for(feeds))
        run.feed(feeds)
        return run

    def _run_steps(self, graph: Node) -> None:
        nodes = [_node_of(codelet, graph) for codelet in self.codelets]
        for step in sorted(self.steps, key=lambda step: (not step.is_preproc, step.level)):
            for at, node in enumerate(nodes):
                result = step.function(self, node, self.codelets[at], **step.arguments)
                if not isinstance(result, Codelet):
                    raise GraphError(f"the step '{step.name}' must return its codelet, not {result!r}")
                self.codelets[at] = result
        for node, codelet in zip(nodes, self.codelets):
            finish(self, node, codelet)

    @property
    def _compiled(self) -> Compiled:
        if self._result is None:
            raise GraphError(f"the program '{self.name}' isn't compiled yet: call compile() first")
        return self._result

    @property
    def words(self) -> list[int]:
        return list(self._compiled.words)

    def emit(self, kind: str) -> Any:
        """A dict for "json" and "json_no_ops", and a string for the other EMIT_KINDS."""
        if kind not in EMIT_KINDS:
            raise GraphError(f"can't emit {kind!r}; the kinds are {', '.join(EMIT_KINDS)}")
        compiled = self._compiled
        if kind == "string_final":
            return isa.listing(compiled.words)
        if kind in ("binary", "decimal"):
            return "".join(f"{word:032b}\n" if kind == "binary" else f"{word}\n" for word in compiled.words)
        layers = [Description(codelet, self.hag, compiled.placing.static) for codelet in self.codelets]
        if kind == "operations_idx":
            return "\n".join(layer.as_listing() for layer in layers)
        described = {"mode": self.mode, "program": [layer.as_json(kind == "json") for layer in layers]}
        return described | compiled.host_work()

    def save(self, path: PathLike, kind: str = "json") -> None:
        emitted = self.emit(kind)
        write_atomically(path, emitted if isinstance(emitted, str) else json.dumps(emitted, indent=2) + "\n")

    def simulate(self, feeds: Feeds | None = None, /, *, rtl: bool | Rtl = False, **named: Any) -> Simulation:
        """Time the words and, given feeds, execute them. A float graph needs samples to give values.

        With `rtl`, the generated hardware executes them under Verilator, and counts the cycles.
        """
        with working("Simulating GeneSys"):
            run = None if feeds is None and not named else self._fed({**(feeds or {}), **named})
            compiled = run.compiled if run else self._compiled
            if not rtl:
                return Simulation(compiled, run.finish() if run else None)
        return simulate_on_rtl(compiled, run, rtl if isinstance(rtl, Rtl) else Rtl())

    @working("Packing the memory image")
    def memory_image(self, feeds: Feeds | None = None) -> bytes:
        """DRAM before the first block: words, weights, margins and, given feeds, the inputs."""
        run = Run(self._compiled) if feeds is None else self._fed(feeds)
        return run.memory.bytes.tobytes()

    @working("Generating the hardware and its test bench")
    def save_rtl(self, folder: PathLike, feeds: Feeds) -> list[Path]:
        """Write the design's Verilog and, in the subfolder `bench`, a test bench that runs these feeds."""
        sizes_of(self.config)  # refuses a design that can't be built, before the run
        run = self._fed(feeds)
        address_map = json.dumps(self.address_map(), indent=2) + "\n"
        return save_design(folder, self.config, bench_files(run) | {"address_map.json": address_map})

    def address_map(self) -> list[dict[str, Any]]:
        """The name, kind, address and bytes of each part of the image, and each tensor's layout.

        With samples, the tensors that the host converts also have a `scale` and a `zero`.
        """
        quantized = self._compiled.quantized
        converted = [
            conversion.fixed for conversion in quantized.conversions.values() if quantized.has_values
        ]
        scales = {fixed.tensor.name: (fixed.scale, fixed.zero) for fixed in converted}
        return [
            entry | dict(zip(("scale", "zero"), scales.get(entry["name"], ())))
            for entry in self._compiled.plan.entries
        ]


def _node_of(codelet: Codelet, graph: Node) -> Node:
    try:
        return find(graph, codelet.name)
    except UnknownNameError:
        return graph


def initialize_program(
    graph: Node,
    hag: Design,
    metadata: Any = None,
    mode: str = "inference",
    *,
    shapes: Mapping[str, Any] | None = None,
    samples: Sequence[Feeds] | None = None,
    tolerance: float = TOLERANCE,
) -> GenesysProgram:
    """A program with no steps, which isn't compiled yet."""
    source = graph if shapes is None and samples is None else Network(graph, shapes, samples, tolerance)
    return GenesysProgram(source, hag, metadata, mode)


@working("Compiling for GeneSys")
@uncollected()
def compile_graph(
    graph: Node | Network,
    config: Design = None,
    shapes: Mapping[str, Any] | None = None,
    samples: Sequence[Feeds] | None = None,
    tolerance: float = TOLERANCE,
) -> GenesysProgram:
    """Compile with the usual steps. To try many configs, pass one `Network(graph, shapes, samples)`."""
    hag = define_genesys(config)
    if isinstance(graph, Network) and (shapes is not None or samples is not None or tolerance != TOLERANCE):
        raise GraphError("a Network already has its shapes, samples and tolerance")
    network = graph if isinstance(graph, Network) else Network(graph, shapes, samples, tolerance)
    program = GenesysProgram(network, hag)
    program.add_compilation_step("pad_operands", pad_operands, preproc=True)
    program.add_compilation_step("tile", tile)
    program.add_compilation_step("hoist", hoist, dependencies=["tile"])
    program.overlaps = True
    program.compile()
    return program


def compile(
    graph: Node, hag: Design, output_path: PathLike, store_output: bool = True, output_type: str = "json"
) -> GenesysProgram:
    """Compile, and write the JSON or the "text" listing into the folder `output_path`."""
    kinds = {"json": ("json", "json"), "text": ("string_final", "txt")}
    if output_type not in kinds:
        raise GraphError(f"output_type is 'json' or 'text', not {output_type!r}")
    program = compile_graph(graph, hag)
    if store_output:
        kind, suffix = kinds[output_type]
        # A name from a model file must not lead out of the folder.
        name = program.name.replace("/", "_").replace("\\", "_")
        program.save(Path(output_path) / f"{name}.{suffix}", kind)
    return program


# The compilation steps. Each is called as `step(program, node, codelet)`, and returns the codelet.

T = TypeVar("T")


def _once(program: GenesysProgram, question: Callable[[Codelet, Config], T], cdlt: Codelet) -> T:
    lengths = ((loop, repr(length)) for loop, length in cdlt.tile.items())  # a step may have set anything
    key = (question, structure(cdlt), *lengths, *cdlt.order)
    if key not in program.answers:
        program.answers[key] = question(cdlt, program.config)
    return cast(T, program.answers[key])


def update_operand_dtypes(
    program: GenesysProgram, node: Node, cdlt: Codelet, dtype_map: Mapping[str, Any] | None = None
) -> Codelet:
    """Store a SIMD layer's operands in the `SIMD` format, but for those that the array reads."""
    formats, config = GENESYS_DTYPES if dtype_map is None else dtype_map, program.config
    wanted = {"inp_weight": config.data_bits, "bias_out": config.accumulator_bits} if cdlt.array else {}
    for key, bits in wanted.items():
        if type_bits(name := formats["SYSTOLIC_ARRAY"][key]) != bits:
            raise ConfigError(f"{key} is {name}, but the array was defined with {bits} bits for it")
    if not cdlt.array:
        bits = type_bits(formats["SIMD"])
        for layout in (
            access.layout for access in (*cdlt.loads, cdlt.result) if not access.layout.feeds_array
        ):
            if not layout.bits <= bits <= config.accumulator_bits:
                raise ConfigError(
                    f"SIMD is {formats['SIMD']}, but '{layout.tensor.name}' needs {layout.bits} bits "
                    f"and the lanes were defined with {config.accumulator_bits}"
                )
            layout.bits = bits
    return cdlt


def pad_operands(program: GenesysProgram, node: Node, cdlt: Codelet, shaped_nodes: Any = None) -> Codelet:
    """Round the loops across the lanes up to whole rows, and give each operand the margins that it reads.

    `shaped_nodes` collects the names of the tensors that have been padded.
    """
    cdlt.extents = cdlt.in_rows(program.config.lanes)
    for operand in (operand for operand in cdlt.operands if isinstance(operand, Operand)):
        operand.layout.make_room(operand.reach)
        if isinstance(shaped_nodes, list) and operand.layout.tensor.name not in shaped_nodes:
            shaped_nodes.append(operand.layout.tensor.name)
    return cdlt


def tile(program: GenesysProgram, node: Node, cdlt: Codelet) -> Codelet:
    """Cut the loops into the tiles that run fastest, and visit those in the order the result is stored."""
    if not cdlt.extents:
        pad_operands(program, node, cdlt)
    cdlt.tile, cdlt.order = dict(_once(program, best_tile, cdlt)), storage_order(cdlt)
    return cdlt


def finish(program: GenesysProgram, node: Node, cdlt: Codelet) -> None:
    """Supply what no step has decided, and check what users' steps have. A loop left out isn't cut."""
    if not cdlt.extents:
        pad_operands(program, node, cdlt)
    if not cdlt.tile:
        tile(program, node, cdlt)
    cdlt.tile, cdlt.order = cdlt.extents | cdlt.tile, cdlt.order or storage_order(cdlt)
    _once(program, check_tile, cdlt)


def hoist(program: GenesysProgram, node: Node, cdlt: Codelet) -> Codelet:
    """Order the loops over tiles so that the costlier load can leave the inner ones, and move loads out."""
    finish(program, node, cdlt)
    cdlt.order, cdlt.is_hoisted = _once(program, best_order, cdlt), True
    return cdlt
