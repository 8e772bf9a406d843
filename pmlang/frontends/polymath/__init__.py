"""PolyMath's .srdfg files, in both of its schemas."""

from __future__ import annotations

from pmlang.errors import FileFormatError, PmlangError
from pmlang.files import PathLike
from pmlang.frontends.polymath.indexed import read_indexed
from pmlang.frontends.polymath.messages import parse
from pmlang.frontends.polymath.scalar import is_scalar_level, read_scalars
from pmlang.lang.node import Node
from pmlang.lang.scope import detached


def load(path: PathLike) -> Node:
    root = parse(path)
    try:
        with detached():
            return read_scalars(root) if is_scalar_level(root) else read_indexed(root)
    except PmlangError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        # Nodes are rebuilt by the language's own constructors, from whatever operands the file has.
        raise FileFormatError(f"it has a malformed node ({type(error).__name__}: {error})") from None
