"""Running a compiled program on the generated hardware."""

from __future__ import annotations

import numpy as np

from pmlang.backends.genesys.codegen.compiled import Compiled
from pmlang.backends.genesys.rtl.verilator import HardwareMachine, Rtl, build
from pmlang.backends.genesys.simulator.blocks import block_length
from pmlang.backends.genesys.simulator.memories import Memory
from pmlang.backends.genesys.simulator.report import Simulation
from pmlang.backends.genesys.simulator.run import Run
from pmlang.errors import UnsupportedError
from pmlang.passes.quantize.network import Feeds
from pmlang.progress import counting, working


def simulate_on_rtl(compiled: Compiled, feeds: Feeds | None, options: Rtl) -> Simulation:
    """No cycle depends on a value, so without feeds the words run on a memory of zeros."""
    if not compiled.words:
        raise UnsupportedError(
            "nothing in the model runs on GeneSys, so there is nothing to run on its hardware"
        )
    build(compiled.config, options)
    with working("Packing the memory image"):
        expected, run = sum(layer.cycles for layer in Simulation(compiled, None).layers), None
        if feeds is None:
            memory = Memory(compiled.plan.size)
            memory.write(compiled.entry, np.array(compiled.words, "<u4"))
        else:
            run = Run(compiled, compiled.network.arrays(feeds))
            run.feed()
            memory = run.memory
    with (
        HardwareMachine(
            compiled.config, memory, compiled.entry, block_length(compiled.words), options
        ) as machine,
        counting("Running the hardware's cycles") as report,
    ):
        machine.on_progress = lambda cycles: report(cycles, max(cycles, expected))
        if run:
            run.machine = machine
            return Simulation(compiled, run.finish(), machine.timings)
        while machine.link:
            machine.run_block()
        return Simulation(compiled, None, machine.timings)
