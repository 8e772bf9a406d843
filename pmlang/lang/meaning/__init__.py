"""What each kind of node means: the nodes it needs first, and its value once they have theirs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, singledispatch
from typing import Any

from pmlang.errors import GraphError, UnsupportedError
from pmlang.ir.dtypes import FLOAT64, OPEN
from pmlang.ir.sizes import OpenSize
from pmlang.lang import functions, host, sizes
from pmlang.lang.expressions import OPERATORS, Operation, func_op, index, var_index
from pmlang.lang.feeds import ArraySpec, conform
from pmlang.lang.functions import GroupNode
from pmlang.lang.loops import after_loop, break_if, loop, loop_end, trip_start
from pmlang.lang.meaning import loops, operators, subscripts, writes
from pmlang.lang.meaning.elaboration import Elaboration, is_array
from pmlang.lang.meaning.terms import Term
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.template import Template
from pmlang.lang.transformations import Transformation
from pmlang.lang.variables import input, output, parameter, placeholder, state, temp, variable, write


def needs(run: Elaboration, node: Node) -> Iterable[Node]:
    """The operands to work out before a node. Each has its value by the time the next is asked for."""
    if isinstance(node, func_op):
        return nodes_in((node.args, node.kwargs))
    if isinstance(node, loop_end):
        return loops.needs_of_end(node, run)
    if isinstance(node, write):
        if isinstance(node, trip_start | after_loop):
            return node.args[::2] if isinstance(node, trip_start) else node.args[:1]
        return _needs_of_write(node, run)
    if isinstance(node, host.predicate):
        return _needs_of_predicate(node, run)
    if isinstance(node, Template):
        return node.results[-1:]
    if isinstance(node, (index, loop)):  # sizes are the caller's to work out
        return (bound for bound in node.args if loops.is_dependent(bound, run))
    return () if isinstance(node, host.try_) else nodes_in(node.args)


def _needs_of_write(node: write, run: Elaboration) -> Iterator[Node]:
    yield from nodes_in(node.args[:2])
    if writes.keeps_old_values(run, node):
        yield node.args[2]


def _needs_of_predicate(node: host.predicate, run: Elaboration) -> Iterator[Node]:
    yield from nodes_in(node.args[0])
    yield from nodes_in(_chosen_branch(run, node))


@singledispatch
def compute(node: Node, run: Elaboration) -> Any:
    raise GraphError(f"'{node.name}' is a graph, and has no value of its own")


rule_for: Callable[..., Callable[..., Any]] = lru_cache(1 << 10)(compute.dispatch)
compute.register(index, loops.index_values)
compute.register(loop, loops.counter_value)
compute.register(trip_start, loops.current_value)
compute.register(break_if, loops.has_stopped)
compute.register(loop_end, loops.final_values)
compute.register(after_loop, lambda node, run: run.value(node.args[0])[node.kwargs["position"]])
compute.register(var_index, subscripts.read)
compute.register(Operation, operators.elementwise)
compute.register(GroupNode, operators.reduced)
compute.register(write, writes.written)
compute.register(Transformation, subscripts.transformed)


@compute.register
def _(node: placeholder, run: Elaboration) -> Any:
    if isinstance(node, output | temp):
        zero = run.builder.constant(0 if node.dtype is None else node.dtype.type(0))
        return Term(run.shape(node), zero.expr, (), zero.weak)
    if node.fixed is not None:
        return node.fixed
    is_setting = isinstance(node, parameter) and node.default is not None
    if is_setting and node.dtype is not None and run.compiling and not run.builder.is_open:
        # It is built in, since feeding it binds the graph again.
        return run.builder.constant(conform(node.default, node.dtype, node.name))
    if node.default is not None:
        return run.admit(node, node.default)
    if run.assumed is None:
        raise node.missing_error(_sized_by(node, run.graph))
    if isinstance(node, parameter) and node.dtype is None:
        return run.admit(node, 0.0)  # any Python number can be fed in its place
    return run.admit(node, ArraySpec(run.shape(node), run.assumed if run.assumed != OPEN else FLOAT64))


def _sized_by(size: Node, graph: Node) -> str | None:
    """The first array from whose shape a size would have been inferred."""
    arrays = (node for node in graph.nodes.values() if isinstance(node, input | state))
    return next((array.name for array in arrays if any(extent is size for extent in array.dims)), None)


@compute.register
def _(node: variable, run: Elaboration) -> Any:
    return run.python(node.args[0])


@compute.register
def _(node: Template, run: Elaboration) -> Any:
    return run.value(node.results[-1]) if node.results else None


@compute.register
def _(node: func_op, run: Elaboration) -> Any:
    if node.is_operator:
        values = list(map(run.value, node.args))
        kinds = set(map(type, values))
        has_array = Term in kinds or OpenSize in kinds or any(map(is_array, values))
        if has_array and not any(issubclass(kind, (str, bytes, dict, set)) for kind in kinds):
            return operators.operator_on_arrays(node, run)
        return _python_operator(node, _on_host(run, node, node.args), run)
    if node.function is None and node.op_name == "identity":
        return (
            run.value(node.args[0]) if isinstance(node.args[0], Node) else _on_host(run, node, node.args[0])
        )
    if node.function is None and node.op_name == "getitem" and subscripts.is_array_slice(node, run):
        return subscripts.sliced(node, run)
    function = node.function or host.BUILT_IN[node.op_name]
    if function in (sizes.same_size, sizes.checked_size, sizes.broadcast_size):  # a size is built in anyway
        return function(*run.setting(node.args))
    return function(*_on_host(run, node, node.args), **_on_host(run, node, node.kwargs))


def _python_operator(node: func_op, operands: Any, run: Elaboration) -> Any:
    """Where Python has no real result, as for `1 / 0` and `(-4) ** 0.5`, an array gets what targets give."""
    if node.kwargs.get("as_python"):
        return OPERATORS[node.op_name](*operands)
    if node.op_name == "invert" and isinstance(operands[0], bool):
        return not operands[0]  # Python's own ~True is -2, which is true too
    are_real = all(isinstance(operand, int | float) for operand in operands)
    try:
        result = OPERATORS[node.op_name](*operands)
    except (ArithmeticError, ValueError):
        if not (are_real and run.is_for_an_array()):
            raise
        return operators.operator_on_arrays(node, run)
    return math.nan if are_real and isinstance(result, complex) else result


def _on_host(run: Elaboration, node: Node, operands: Any) -> Any:
    """The actual values of a node's operands, which a compiled program can have only for settings."""
    if any(map(run.varies, nodes_in(operands))):
        raise UnsupportedError(
            f"'{node.name}' runs Python ({node.op_name}) on a value that changes with each trip of a loop"
        )
    if run.compiling and any(node in run.data_dependent for node in nodes_in(operands)):
        raise UnsupportedError(
            f"'{node.name}' runs Python ({node.op_name}) on data, so it can be called but not compiled"
        )
    return run.python(operands)


def _chosen_branch(run: Elaboration, node: host.predicate) -> Any:
    condition, chosen, other = node.args
    return chosen if _on_host(run, node, condition) else other


@compute.register
def _(node: host.predicate, run: Elaboration) -> Any:
    branch = _chosen_branch(run, node)
    return run.value(branch) if isinstance(branch, Node) else _on_host(run, node, branch)


@compute.register
def _(node: host.try_, run: Elaboration) -> Any:
    attempt, handlers, cleanup = node.args
    if run.compiling:
        raise UnsupportedError(
            f"'{node.name}' catches Python exceptions, so it can be called but not compiled"
        )
    try:
        return run.python(attempt)
    except Exception as error:
        for caught, fallback in handlers:
            if isinstance(error, caught):
                return run.python(fallback)
        raise
    finally:
        run.python(cleanup)


@compute.register
def _(node: host.lazy_constant, run: Elaboration) -> Any:
    return node.result()


@compute.register
def _(node: functions.widened, run: Elaboration) -> Term:
    return run.builder.widened(run.term(node.args[0]))


@compute.register
def _(node: functions.widened_if_real, run: Elaboration) -> Term:
    return run.builder.widened(run.term(node.args[0]), only_real=True)


@compute.register
def _(node: functions.cast_like, run: Elaboration) -> Term:
    return run.builder.cast_like(run.term(node.args[0]), list(map(run.term, sizes.as_tuple(node.args[1]))))


@compute.register
def _(node: functions.lowest_of, run: Elaboration) -> Term:
    return run.builder.lowest_of(run.term(node.args[0]))


@compute.register
def _(node: host.host_step, run: Elaboration) -> Any:
    if run.compiling:
        run.data_dependent.discard(node)  # the feeds that it comes from are now built in
        return run.python(node)
    return node.apply(run.python(node.args))
