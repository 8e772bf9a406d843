"""PyTorch's core operators, as calls to the operator library.

Each takes PyTorch's own arguments, with nodes for tensors. No operator's gradient is written here:
those that PyTorch doesn't decompose are derived from the forward formula.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.lang.gradient import backward, gradient
from pmlang.lang.sizes import broadcast_shape
from pmlang.ops.defining import Operand, as_axes, replaced
from pmlang.passes.grad import weighted_sum

Operator = Callable[..., Any]


def call(name: str, /, *operands: Operand, **settings: Any) -> Operand:
    """A library template's result."""
    out = pm.temp()
    ops.TEMPLATES[name](*operands, out, **settings)
    return out


def _derived(function: Operator, incoming: Operand, *operands: Operand) -> list[Operand]:
    """The gradient of each operand of a function, given that of its result."""
    copies = [call("tensor_copy", each) for each in operands]  # one tensor may be given twice
    sweep = backward(weighted_sum(function(*copies), incoming), copies)
    return [gradient(sweep, position) for position in range(len(operands))]


def _convolution(
    x: Operand,
    w: Operand,
    bias: Operand,
    stride: Any,
    pad: Any,
    dilation: Any,
    transposed: bool,
    out_pad: Any,
    groups: int,
) -> Operand:
    name = ("conv_transpose" if transposed else "conv") + ("" if bias is None else "_bias")
    settings = {"stride": stride, "pad": pad, "dilation": dilation, "groups": groups}
    return call(
        name,
        x,
        w,
        *([] if bias is None else [bias]),
        **settings,
        **({"out_pad": out_pad} if transposed else {}),
    )


def _convolution_backward(
    g: Operand, x: Operand, w: Operand, bias_sizes: Any, *settings: Any
) -> list[Operand]:
    derived = _derived(lambda x, w: _convolution(x, w, None, *settings[:-1]), g, x, w)
    return [*derived, _reduce("sum", g, [0, *range(2, len(g.dims))])]


def _batched(rank: int, function: Operator, x: Operand) -> Operand:
    """A pool's result, for an image that may have no batch axis."""
    if len(x.dims) == rank + 2:
        return function(x)
    out = function(pm.reshape(x, (1, *x.dims)))
    return pm.reshape(out, out.dims[1:])


def _max_pool(
    name: str,
    rank: int,
    x: Operand,
    kernel: Any,
    stride: Any = (),
    pad: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Operand:
    settings = {"stride": stride or kernel, "pad": pad, "dilation": dilation, "ceil_mode": ceil_mode}
    return _batched(rank, partial(call, name, kernel_size=kernel, **settings), x)


def _max_pool_with_indices(rank: int, x: Operand, *settings: Any) -> tuple[Operand, Operand]:
    positions = _max_pool("max_pool_positions", rank, x, *settings) % math.prod(x.dims[-rank:])
    return _max_pool("max_pool", rank, x, *settings), positions


def _avg_pool(
    rank: int,
    x: Operand,
    kernel: Any,
    stride: Any = (),
    pad: Any = 0,
    ceil_mode: bool = False,
    count_pad: bool = True,
    divisor: Any = None,
) -> Operand:
    if divisor is not None:
        raise UnsupportedError("pmlang's average pool has no divisor_override")
    settings = {"stride": stride or kernel, "pad": pad, "ceil_mode": ceil_mode, "count_pad": count_pad}
    return _batched(rank, partial(call, "avg_pool", kernel_size=kernel, **settings), x)


def _adaptive_avg_pool(x: Operand, sizes: Sequence[int]) -> Operand:
    image = x.dims[-len(sizes) :]
    if any(own % size for own, size in zip(image, sizes)):
        raise UnsupportedError(f"an adaptive pool from {image} to {tuple(sizes)} has uneven windows")
    return _avg_pool(len(sizes), x, [own // size for own, size in zip(image, sizes)])


def _backward_of(function: Operator, unused: int = 0) -> Operator:
    """The operator that takes a gradient and then a function's own arguments, with a few more at the end."""
    return lambda g, x, *rest: _derived(lambda x: function(x, *rest[: len(rest) - unused]), g, x)[0]


def _attention(
    q: Operand,
    k: Operand,
    v: Operand,
    dropout: float = 0.0,
    causal: bool = False,
    attn_mask: Operand = None,
    scale: Any = None,
) -> Operand:
    if dropout:
        raise UnsupportedError("pmlang's attention has no dropout")
    return call("attention", q, k, v, causal=causal, scale=scale, bias=attn_mask)


def _attention_backward(
    g: Operand, q: Operand, k: Operand, v: Operand, out: Operand, sums: Operand, *settings: Any, **named: Any
) -> list[Operand]:
    return _derived(lambda *operands: _attention(*operands, *settings, **named), g, q, k, v)


def _reduce(kind: str, x: Operand, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Operand:
    return call(f"reduce_{kind}", x, axes=None if axes == [] else axes, keepdims=keepdim) if x.dims else x


def _search(kind: str, x: Operand, axis: int | None = None, keepdim: bool = False) -> Operand:
    if axis is None or not x.dims:
        return pm.reshape(_search(kind, pm.reshape(x, (-1,)), 0), (1,) * len(x.dims) * keepdim)
    return call(f"reduce_arg{kind}", x, axis=axis, keepdims=keepdim)


def _extreme(kind: str, x: Operand, axis: int | None = None, keepdim: bool = False) -> Any:
    value = _reduce(kind, x, axis, keepdim)
    return value if axis is None else (value, _search(kind, x, axis, keepdim))


def _var_mean(
    x: Operand, axes: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Operand, Operand]:
    reduced = as_axes(axes or None, len(x.dims))
    # Measured from its first element, a constant has exactly its own mean. A batch norm magnifies any error.
    origin: Operand = 0
    if math.prod(x.dims) > 1:
        corner = [1 if k in reduced else size for k, size in enumerate(x.dims)]
        first = call("tensor_slice", x, starts=[0] * len(corner), counts=corner)
        origin = pm.where(pm.abs(first) < math.inf, first, 0)
    mean = _reduce("mean", x - origin, axes, True) + origin
    squares = _reduce("sum", pm.square(x - mean), axes, keepdim)
    count = math.prod(x.dims[k] for k in reduced) - (1 if correction is None else correction)
    return squares / max(count, 0), pm.reshape(mean, squares.dims)


def _slice(x: Operand, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Operand:
    axis %= len(x.dims)
    chosen, rank = range(x.dims[axis])[start:end:step], len(x.dims)
    starts, steps = replaced([0] * rank, axis, chosen.start), replaced([1] * rank, axis, step)
    return call("tensor_slice", x, starts=starts, counts=replaced(x.dims, axis, len(chosen)), steps=steps)


def _slice_scatter(
    x: Operand, part: Operand, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Operand:
    axis %= len(x.dims)
    out, at = call("tensor_copy", x), pm.indices(*part.dims)
    out[replaced(at, axis, at[axis] * step + range(x.dims[axis])[start:end].start)] = part[at]
    return out


def _select(x: Operand, axis: int, position: int) -> Operand:
    return pm.reshape(_slice(x, axis, position, position + 1 or None), replaced(x.dims, axis % len(x.dims)))


def _unsqueeze(x: Operand, axis: int) -> Operand:
    axis %= len(x.dims) + 1
    return pm.reshape(x, (*x.dims[:axis], 1, *x.dims[axis:]))


def _squeeze(x: Operand, axes: Any = None) -> Operand:
    chosen = as_axes(axes, len(x.dims)) if x.dims else []
    return pm.reshape(x, [size for k, size in enumerate(x.dims) if size != 1 or k not in chosen])


def _split(x: Operand, sizes: Sequence[int], axis: int = 0) -> list[Operand]:
    return [_slice(x, axis, sum(sizes[:k]), sum(sizes[: k + 1])) for k in range(len(sizes))]


def _filled(shape: Sequence[int], value: Operand, **_: Any) -> Operand:
    return call("tensor_expand", value, new_shape=tuple(shape))


def _expand(x: Operand, sizes: Sequence[int], implicit: bool = False) -> Operand:
    return _filled([1 if size == -1 else size for size in sizes], x)


def _arange(start: float, end: float, step: float = 1, **_: Any) -> Operand:
    (k,), out = pm.indices(max(math.ceil((end - start) / step), 0)), pm.temp()
    out[k] = k * step + start
    return out


def _pad(x: Operand, counts: Sequence[int], value: float = 0) -> Operand:
    counts = [*counts, *[0] * (2 * len(x.dims) - len(counts))]
    return call("tensor_pad", x, pad_start=counts[-2::-2], pad_end=counts[::-2], value=value)


def _repeat(x: Operand, counts: Sequence[int]) -> Operand:
    return call("tensor_tile", pm.reshape(x, (1,) * (len(counts) - len(x.dims)) + x.dims), repeats=counts)


def _addressed(x: Operand, keys: Sequence[Operand]) -> tuple[tuple[pm.index, ...], list[Operand]]:
    """The indices of x[keys], in which None keeps an axis, and the subscripts of `x` that they stand for."""
    used = [k for k, key in enumerate(keys) if key is not None]
    if any(keys[k].dtype.kind == "b" for k in used):
        raise UnsupportedError("indexing by a mask gives a shape that depends on the data")
    shape = broadcast_shape(*(keys[k].dims for k in used))
    picks, own = pm.indices(*shape), pm.indices(*x.dims)
    subscripts: list[Operand] = list(own)
    for k in used:
        position = _filled(shape, keys[k])[picks] if shape else keys[k]
        subscripts[k] = pm.where(position < 0, position + x.dims[k], position)
    kept = [each for k, each in enumerate(own) if k not in used]
    cut = used[0] if used[-1] - used[0] + 1 == len(used) else 0
    return (*kept[:cut], *picks, *kept[cut:]), subscripts


def _index(x: Operand, keys: Sequence[Operand]) -> Operand:
    (at, subscripts), out = _addressed(x, keys), pm.temp()
    out.set_shape([each.extent for each in at])
    out[at] = x[subscripts]
    return out


def _index_put(x: Operand, keys: Sequence[Operand], values: Operand, accumulate: bool = False) -> Operand:
    if len(keys) == 1 and keys[0].dtype.kind == "b" and math.prod(values.dims) == 1:
        mask = pm.reshape(keys[0], keys[0].dims + (1,) * (len(x.dims) - len(keys[0].dims)))
        return pm.where(mask, x + values if accumulate else values, x)
    (at, subscripts), out = _addressed(x, keys), call("tensor_copy", x)
    values = _filled([each.extent for each in at], values)[at] if at else values
    pm.write(values, subscripts, out, "add" if accumulate else None)
    return out


def _scatter(combine: str | None, x: Operand, axis: int, positions: Operand, values: Operand) -> Operand:
    values = values if isinstance(values, pm.Node) else _filled(positions.dims, values)
    return call("tensor_scatter_elements", x, positions, values, axis=axis, combine=combine)


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Operand:
    return a / b if rounding_mode is None else a // b if rounding_mode == "floor" else pm.truncdiv(a, b)


def _same(x: Operand, *_: Any, **__: Any) -> Operand:
    return x


def _as_bool(function: Operator) -> Operator:
    return lambda *operands: function(*(pm.cast("bool", each) for each in operands))


# Their tensor operands are first converted to the result's type, as PyTorch does.
PROMOTING: dict[str, Operator] = {
    **{
        name: getattr(pm, name)
        for name in ("abs", "atan2", "ceil", "cos", "erf", "exp", "expm1", "floor", "fmod")
    },
    **{name: getattr(pm, name) for name in ("log", "log10", "log1p", "log2", "maximum", "minimum", "round")},
    **{name: getattr(pm, name) for name in ("rsqrt", "sigmoid", "sign", "sin", "sqrt", "tanh")},
    **{
        name: partial(call, f"elem_{name}")
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan")
    },
    **{name: partial(_reduce, name) for name in ("sum", "prod", "mean")},
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else b * alpha),
    "mul": operator.mul,
    "div": _divide,
    "neg": operator.neg,
    "pow": operator.pow,
    "remainder": operator.mod,
    "reciprocal": partial(call, "reciprocal"),
    "trunc": lambda x: pm.truncdiv(x, 1),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "clamp": lambda x, min=None, max=None: pm.clip(min, max, x),
    "hardtanh": lambda x, low=-1, high=1: pm.clip(low, high, x),
    "relu": partial(call, "relu"),
    "leaky_relu": lambda x, slope=0.01: call("leaky_relu", x, alpha=slope),
    "gelu": partial(call, "gelu"),
    "cumsum": lambda x, axis, dtype=None: call("cumulative_sum", x, axis=axis) if x.dims else x,
    "cat": lambda parts, axis=0: call(
        "concat", *([x for x in parts if x.dims != (0,)] or parts[:1]), axis=axis
    ),
}

# Their tensor operands are first converted to one type.
COMPARING: dict[str, Operator] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "ne")},
    "eq": pm.equal,
}

OPERATORS: dict[str, Operator] = {
    **PROMOTING,
    **COMPARING,
    **dict.fromkeys(
        ("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "convert_element_type"), _same
    ),
    "where": pm.where,
    "isnan": pm.isnan,
    "isinf": partial(call, "elem_is_inf"),
    "logical_not": pm.logical_not,
    "logical_and": _as_bool(operator.and_),
    "logical_or": _as_bool(operator.or_),
    "logical_xor": _as_bool(operator.xor),
    "mm": partial(call, "matmul"),
    "bmm": partial(call, "matmul"),
    "addmm": lambda c, a, b, **factors: call("gemm", a, b, c, **factors),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **{f"max_pool{n}d_with_indices": partial(_max_pool_with_indices, n) for n in (2, 3)},
    **{
        f"max_pool{n}d_with_indices_backward": _backward_of(partial(_max_pool, "max_pool", n), 1)
        for n in (2, 3)
    },
    **{f"avg_pool{n}d": partial(_avg_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d_backward": _backward_of(partial(_avg_pool, n)) for n in (2, 3)},
    "_adaptive_avg_pool2d": _adaptive_avg_pool,
    "_adaptive_avg_pool2d_backward": lambda g, x: _backward_of(_adaptive_avg_pool)(g, x, g.dims[-2:]),
    "_softmax": lambda x, axis, half_to_float: call("softmax", x, axis=axis),
    "_log_softmax": lambda x, axis, half_to_float: call("log_softmax", x, axis=axis),
    # The second result is read only by the backward operator, which here has no use for it.
    "_scaled_dot_product_flash_attention_for_cpu": lambda q, *rest, **named: (
        _attention(q, *rest, **named),
        _filled(q.dims[:3], 0),
    ),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "any": lambda x, *rest: _reduce("max", pm.cast("bool", x), *rest),
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{f"arg{name}": partial(_search, name) for name in ("max", "min")},
    "var_mean": _var_mean,
    "var": lambda *args, **named: _var_mean(*args, **named)[0],
    "view": pm.reshape,
    "permute": lambda x, axes: pm.transpose(x, [k % len(axes) for k in axes]),
    "expand": _expand,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "slice": _slice,
    "select": _select,
    "split_with_sizes": _split,
    "slice_scatter": _slice_scatter,
    "select_scatter": lambda x, part, axis, at: _slice_scatter(x, _unsqueeze(part, axis), axis, at),
    "flip": pm.flip,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "copy": lambda x, source, non_blocking=False: _filled(x.dims, source),
    "full": _filled,
    "full_like": lambda x, value, **_: _filled(x.dims, value),
    "scalar_tensor": partial(_filled, ()),
    "empty": lambda shape, **_: _filled(shape, 0),
    "empty_strided": lambda shape, strides, **_: _filled(shape, 0),
    "new_empty_strided": lambda x, shape, strides, **_: _filled(shape, 0),
    "arange": _arange,
    "embedding": lambda table, ids, *_: call("tensor_gather", table, ids),
    "index_select": lambda x, axis, ids: call("tensor_gather", x, pm.reshape(ids, (-1,)), axis=axis),
    "gather": lambda x, axis, ids, sparse_grad=False: call("tensor_gather_elements", x, ids, axis=axis),
    "scatter": partial(_scatter, None),
    "scatter_add": partial(_scatter, "add"),
    "index": _index,
    "index_put": _index_put,
}
