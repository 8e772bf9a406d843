"""Opening .srdfg files: pmlang's own, and PolyMath's."""

from __future__ import annotations

from pmlang import proto
from pmlang.errors import FileFormatError, PmlangError
from pmlang.files import PathLike
from pmlang.frontends import polymath
from pmlang.lang.node import Node


def pb_load(path: PathLike, verbose: bool = False) -> Node:
    """The graph in a file. Loading imports and calls nothing that the file names."""
    try:
        graph = proto.load(path) if proto.is_pmlang_file(path) else polymath.load(path)
    except PmlangError as error:
        raise FileFormatError(f"{path} can't be loaded: {error.message}") from None
    if verbose:
        print(f"{path}: the graph '{graph.name}', with {len(graph.nodes):,} nodes")
    return graph
