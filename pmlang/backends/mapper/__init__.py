"""Mapping any formula onto an accelerator that the user describes.

`layers` turns statements into boxes of loops. For each, `search` finds the mapping that `model` prices lowest
on the `hardware`, and `schedule` writes that as a loop nest. `network` gives the layers their units and keeps
tensors on chip, and `report` adds up what it all costs.
"""

from pmlang.backends.mapper.hardware import Design, load_architecture
from pmlang.backends.mapper.network import MappedProgram, compile_graph
from pmlang.backends.mapper.report import Simulation
from pmlang.backends.mapper.workload import Workload

__all__ = ["Design", "MappedProgram", "Simulation", "Workload", "compile_graph", "load_architecture"]
