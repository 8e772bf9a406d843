"""The transforms that shorten what each trip of a sequential loop must wait for from the one before."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from pmlang.backends.loops.nest import (
    Binding,
    Block,
    For,
    Memory,
    Node,
    Store,
    allocate,
    as_load,
    assign,
    block,
    stores,
    walk,
    when,
)
from pmlang.backends.loops.transforms import whole_number, with_expressions
from pmlang.ir import Apply, Const, Expr, Load, Tensor, affine, build
from pmlang.ir.build import FALSE, TRUE, as_affine
from pmlang.ir.dtypes import FLOAT32, FLOAT64
from pmlang.ir.guards import conjuncts
from pmlang.ir.primitives import ORDERINGS
from pmlang.ir.traverse import loads, replace_parts, rewrite, substitute


def shorten_recurrences(nest: Node) -> Node:
    """All of this module's transforms."""
    nest = branch_on_exits(nest)
    for transform in (contract_linear_recurrences, forward_stores, regroup_extremes, branch_on_records):
        nest = _in_innermost_loops(nest, transform)
    return nest


def _in_innermost_loops(nest: Node, transform: Callable[[For], Node]) -> Node:
    if not isinstance(nest, For) or any(isinstance(node, For) for node in walk(nest.body)):
        return nest.rebuilt([_in_innermost_loops(child, transform) for child in nest.children])
    return transform(nest) if nest.binding is Binding.SERIAL and not nest.is_independent else nest


def regroup_extremes(loop: For) -> Node:
    """min(min(a, last), b)  ->  min(last, min(a, b)), so that a trip waits for one comparison."""
    scalars = {tensor for tensor in loop.writes if tensor.size == 1}

    def terms(expr: Expr, op: str) -> list[Expr]:
        is_same = isinstance(expr, Apply) and expr.op == op
        return [term for part in expr.operands for term in terms(part, op)] if is_same else [expr]

    def regrouped(expr: Expr) -> Expr | None:
        if not isinstance(expr, Apply) or expr.op not in ("min", "max"):
            return None
        found = terms(expr, expr.op)
        ready = [term for term in found if scalars.isdisjoint(load.tensor for load in loads(term))]
        if not 1 < len(ready) < len(found):
            return None
        fold = partial(reduce, partial(build.apply, expr.op))
        return fold([fold([term for term in found if term not in ready]), fold(ready)])

    return loop.rebuilt([with_expressions(loop.body, partial(rewrite, rule=regrouped))])


def _steps_of(loop: For) -> list[Node]:
    return list(loop.body.nodes if isinstance(loop.body, Block) else [loop.body])


def branch_on_exits(nest: Node) -> Node:
    """c = f(); A if not c; B if not c  ->  c = f(); if not c: A; B, which a processor starts ahead of c."""
    nest = nest.rebuilt([branch_on_exits(child) for child in nest.children])
    if not isinstance(nest, For) or not isinstance(nest.until, Load):
        return nest
    return nest.rebuilt([_branched(_steps_of(nest))])


def _branched(steps: Sequence[Node]) -> Node:
    for place, step in enumerate(steps, 1):
        rest = steps[place:]
        if not (flag := _scalar_assigned(step)) or any(flag.tensor in later.writes for later in rest):
            continue
        if not any(isinstance(later, Store) and later.guard is build.negate(flag) for later in rest):
            continue
        assert isinstance(step, Store)
        tests = [flag] if flag.tensor in step.reads else [flag, *step.values]
        ending = list(_assuming(rest, dict.fromkeys(tests, TRUE)))
        if all(isinstance(later, Store) for later in ending):  # or else much would be compiled twice
            failed = [part for test in tests for part in _alternatives(test)]
            going_on = _branched(list(_assuming(rest, dict.fromkeys(failed, FALSE))))
            return block(*steps[:place], when(flag, block(*ending)), when(build.negate(flag), going_on))
    return block(*steps)


def _scalar_assigned(step: Node) -> Load | None:
    """The target of a plain store to a tensor of one element."""
    is_plain = isinstance(step, Store) and len(step.targets) == 1 and not step.fold and step.guard is TRUE
    return step.targets[0] if is_plain and step.targets[0].tensor.size == 1 else None  # type: ignore[attr-defined]


def _alternatives(test: Expr) -> Iterator[Expr]:
    """The tests that fail if this one does."""
    yield test
    match test:
        case Apply("where", (earlier, always, later)) if always is TRUE:
            yield from (*_alternatives(earlier), *_alternatives(later))


def _assuming(steps: Sequence[Node], known: dict[Expr, Expr]) -> Iterator[Node]:
    """The steps that have any effect, given some values that hold until what they read is written."""

    def kept_by(step: Node) -> dict[Expr, Expr]:
        return {
            expr: value
            for expr, value in known.items()
            if step.writes.isdisjoint(load.tensor for load in loads(expr))
        }

    for step in steps:
        step = with_expressions(
            step, partial(replace_parts, values=known if isinstance(step, Store) else kept_by(step))
        )
        if _is_idle(step):
            continue
        known = kept_by(step)
        if (target := _scalar_assigned(step)) and isinstance(value := step.expressions[0], Const):
            known[target] = value
        yield step


def _is_idle(node: Node) -> bool:
    if isinstance(node, Store):
        return node.guard is FALSE
    has_no_trips = isinstance(node, For) and isinstance(node.stop, Const) and node.stop.value <= 0
    return has_no_trips or all(map(_is_idle, node.children))


def branch_on_records(loop: For) -> Node:
    """best = where(x < best, x, best)  ->  if x < best: best = x, since a search seldom finds a record."""
    steps = _steps_of(loop)
    flags = {flag: step.expressions[0] for step in steps if (flag := _scalar_assigned(step))}
    updates: dict[Node, tuple[Expr, Load, Expr]] = {}
    for step in steps:
        match _scalar_assigned(step), step.expressions[:1]:
            case Load() as target, [Apply("where", (test, value, kept))] if kept is target:
                updates[step] = test, target, value
    rare = {
        test
        for test, target, value in updates.values()
        for part in conjuncts(flags.get(test, test))  # type: ignore[call-overload]
        if isinstance(part, Apply) and part.op in ORDERINGS and target in part.operands
    }

    def branched(step: Node) -> Node:
        if step not in updates or updates[step][0] not in rare:
            return step
        test, target, value = updates[step]
        return when(test, assign(target, value), is_rare=True)

    return loop.rebuilt([block(*map(branched, steps))])


def contract_linear_recurrences(loop: For) -> Node:
    """for t: y[t] = a * y[t - 1] + x[t] is a sum of products, so they are added without being rounded first.

    Any other recurrence might magnify the difference.
    """

    def contracted(step: Node) -> Node:
        if not isinstance(step, Store) or step.fold or step.reads & loop.writes != step.writes:
            return step
        (tensor, *others), value = step.writes, step.values[0]
        if others or tensor.dtype not in (FLOAT32, FLOAT64) or not _is_linear(value, tensor):
            return step
        return replace(step, values=(_with_products_last(value, tensor),), may_contract=True)

    return loop.rebuilt([block(*map(contracted, _steps_of(loop)))])


def _reads(expr: Expr, tensor: Tensor) -> bool:
    return any(load.tensor is tensor for load in loads(expr))


def _is_linear(expr: Expr, tensor: Tensor) -> bool:
    match expr:
        case Apply("add" | "sub" | "mul" as op, operands):
            varying = [operand for operand in operands if _reads(operand, tensor)]
            return (op != "mul" or len(varying) < 2) and all(_is_linear(part, tensor) for part in varying)
    return isinstance(expr, Load)


def _with_products_last(expr: Expr, tensor: Tensor) -> Expr:
    """a * y + x  ->  x + a * y, and x - a * y  ->  x + (-a) * y. An addition contracts its second term."""
    match expr:
        case Apply("add" | "sub" as op, operands):
            first, second = (_with_products_last(operand, tensor) for operand in operands)
            second = build.apply("neg", second) if op == "sub" else second
            first, second = sorted([first, second], key=partial(_reads, tensor=tensor))
            match second:
                case Apply("neg", (Apply("mul", factors),)):
                    weight, carried = sorted(factors, key=partial(_reads, tensor=tensor))
                    second = build.apply("mul", build.apply("neg", weight), carried)
            return build.apply("add", first, second)
    return expr


def forward_stores(loop: For) -> Node:
    """for t: y[t] = f(y[t - 1])  ->  the last value stays in a register, and isn't waited for from memory."""
    steps, first = _steps_of(loop), as_affine(loop.start)
    found = [step for step in steps if isinstance(step, Store)]
    if first is None or len(found) < len(steps):
        return loop
    starts, ends, registers, forwarded = list[Node](), list[Node](), list[Tensor](), dict[Expr, Expr]()
    values = [value for store in found if store.guard is TRUE for value in store.values]
    for place, store in enumerate(found):
        target, earlier = store.targets[0], substitute(store.targets[0], {loop.index: affine(loop.index) - 1})
        if len(store.targets) > 1 or store.fold or store.guard is not TRUE or earlier is target:
            continue
        readers = [at for at, step in enumerate(found) if earlier in loads(*step.expressions)]
        others = [
            element
            for at, other in enumerate(found)
            for element in other.targets
            if other is not store and element.tensor is target.tensor
            if element is not earlier or any(at < reader for reader in readers)
        ]
        is_alone = all(
            _are_apart(other, element) for other in others for element in (target, as_load(earlier))
        )
        if (
            is_alone
            and all(at.is_linear for at in target.subscripts)
            and any(_always_loads(value, earlier) for value in values)
        ):
            registers += [Tensor(f"{name}{place}", (), target.dtype) for name in ("last", "next")]
            last, following = (Load(register, ()) for register in registers[-2:])
            starts.append(assign(last, substitute(earlier, {loop.index: first})))
            steps[place] = block(replace(store, targets=(following,)), assign(target, following))
            ends.append(assign(last, following))
            forwarded[earlier] = last
    if not registers:
        return loop
    change = partial(replace_parts, values=forwarded)
    body = [  # a target may be an element that is forwarded, and stays in memory
        replace(store, values=tuple(map(change, store.values)), guard=change(store.guard))
        for store in stores(block(*steps))
    ]
    runs = build.apply("lt", loop.start, loop.stop or whole_number(loop.index.extent))
    return when(runs, allocate(registers, Memory.REGISTER, *starts, loop.rebuilt([block(*body, *ends)])))


def _are_apart(one: Load, other: Load) -> bool:
    """Whether two elements of a tensor are always the same distance apart, which isn't 0."""
    gaps = [a - b for a, b in zip(one.subscripts, other.subscripts)]
    return any(not gap.terms and gap.offset for gap in gaps)


def _always_loads(root: Expr, load: Expr) -> bool:
    pending = [root]
    for expr in pending:
        operands = expr.operands[:1] if isinstance(expr, Apply) and expr.op == "where" else expr.operands
        pending += [operand for operand in operands if operand not in pending]
    return load in pending
