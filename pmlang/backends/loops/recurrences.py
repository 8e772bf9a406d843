"""The transforms that shorten what each trip of a sequential loop must wait for from the one before."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from pmlang.backends.loops.nest import (
    Binding,
    Block,
    For,
    If,
    Let,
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
from pmlang.ir.traverse import loads, replace_parts, substitute


def shorten_recurrences(nest: Node) -> Node:
    """All of this module's transforms."""
    return branch_on_records(forward_stores(contract_linear_recurrences(branch_on_exits(nest))))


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


def branch_on_records(nest: Node) -> Node:
    """best = where(x < best, x, best)  ->  if x < best: best = x, since a search seldom finds a record."""
    if not isinstance(nest, For) or any(isinstance(node, For) for node in walk(nest.body)):
        return nest.rebuilt([branch_on_records(child) for child in nest.children])
    steps = _steps_of(nest)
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

    return nest.rebuilt([block(*map(branched, steps))]) if nest.binding is Binding.SERIAL else nest


def contract_linear_recurrences(nest: Node) -> Node:
    """for t: y[t] = a * y[t - 1] + x[t] is a sum of products, so they are added without being rounded first.

    Any other recurrence might magnify the difference.
    """
    if not isinstance(nest, For) or any(isinstance(node, For) for node in walk(nest.body)):
        return nest.rebuilt([contract_linear_recurrences(child) for child in nest.children])

    def contracted(step: Node) -> Node:
        if not isinstance(step, Store) or step.fold or step.reads & nest.writes != step.writes:
            return step
        (tensor, *others), value = step.writes, step.values[0]
        if others or tensor.dtype not in (FLOAT32, FLOAT64) or not _is_linear(value, tensor):
            return step
        return replace(step, values=(_with_products_last(value, tensor),), may_contract=True)

    return nest if nest.is_independent else nest.rebuilt([block(*map(contracted, _steps_of(nest)))])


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


def forward_stores(nest: Node) -> Node:
    """for t: y[t] = f(y[t - 1])  ->  the last value stays in a register, and isn't waited for from memory."""
    if not isinstance(nest, For) or any(isinstance(node, For | If | Let) for node in walk(nest.body)):
        return nest.rebuilt([forward_stores(child) for child in nest.children])
    steps, first = list(nest.body.children or [nest.body]), as_affine(nest.start)
    found = [step for step in steps if isinstance(step, Store)]
    if nest.is_independent or first is None or len(found) < len(steps):
        return nest
    starts, ends, registers, forwarded = list[Node](), list[Node](), list[Tensor](), dict[Expr, Expr]()
    values = [value for store in found if store.guard is TRUE for value in store.values]
    for place, store in enumerate(found):
        target, earlier = store.targets[0], substitute(store.targets[0], {nest.index: affine(nest.index) - 1})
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
            starts.append(assign(last, substitute(earlier, {nest.index: first})))
            steps[place] = block(replace(store, targets=(following,)), assign(target, following))
            ends.append(assign(last, following))
            forwarded[earlier] = last
    if not registers:
        return nest
    change = partial(replace_parts, values=forwarded)
    body = [  # a target may be an element that is forwarded, and stays in memory
        replace(store, values=tuple(map(change, store.values)), guard=change(store.guard))
        for store in stores(block(*steps))
    ]
    runs = build.apply("lt", nest.start, nest.stop or whole_number(nest.index.extent))
    return when(runs, allocate(registers, Memory.REGISTER, *starts, nest.rebuilt([block(*body, *ends)])))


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
