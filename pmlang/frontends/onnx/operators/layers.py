"""Layers: convolutions, pools, resizing, normalizations, softmax and recurrences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx.reading import dtype_of
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.ir.dtypes import INT64, is_float
from pmlang.lang.node import Size
from pmlang.lang.sizes import as_axis, element_count
from pmlang.ops.convolution import convolution_for, slides
from pmlang.ops.defining import one_of
from pmlang.ops.recurrent import ACTIVATIONS
from pmlang.ops.resampling import resize_source
from pmlang.ops.symbolic import choose, greatest, is_equal


def _split_pads(op: Operator, totals: Sequence[Size]) -> tuple[Size, ...]:
    """Each axis's padding shared between its ends. SAME_UPPER puts the odd one at the end."""
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (*small, *large) if op.get("auto_pad") == "SAME_UPPER" else (*large, *small)


def _pads_itself(op: Operator) -> bool:
    modes = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return one_of(op.get("auto_pad") or "NOTSET", modes, "auto_pad").startswith("SAME")


def _geometry(op: Operator, kernel: Sequence[Size]) -> dict[str, Any]:
    ones = (1,) * len(kernel)
    pads = (0, 0) * len(kernel)
    pads = pads if op.get("auto_pad") == "VALID" else op.get("pads") or pads
    return {"stride": op.get("strides") or ones, "pad": pads, "dilation": op.get("dilations") or ones}


def window_settings(op: Operator, kernel: Sequence[Size]) -> dict[str, Any]:
    settings = _geometry(op, kernel)
    if _pads_itself(op):
        axes = zip(op[0].dims[2:], kernel, settings["stride"], settings["dilation"])
        totals = [(width - 1) * gap - (0 if by == 1 else (size - 1) % by) for size, width, by, gap in axes]
        settings["pad"] = _split_pads(op, [greatest(total, 0) for total in totals])
    return settings


@translates("Conv")
def _conv(op: Operator) -> Value:
    x, w, bias, groups = op.widened(), op[1], op.optional(2), op.get("group", 1)
    template, operands = convolution_for(x, groups, bias is not None), filter(None, (x, w, bias))
    return op.emit(template, *operands, to_type=op[0].dtype, groups=groups, **window_settings(op, w.dims[2:]))


@translates("ConvTranspose")
def _conv_transpose(op: Operator) -> Value:
    x, w, bias = op.widened(), op[1], op.optional(2)
    image, kernel = x.dims[2:], w.dims[2:]
    settings = _geometry(op, kernel)
    settings["out_pad"] = op.get("output_padding") or (0,) * len(kernel)
    if "output_shape" in op.attributes or _pads_itself(op):
        axes = zip(image, kernel, settings["stride"], settings["dilation"], settings["out_pad"])
        full = [(size - 1) * by + (width - 1) * gap + 1 + extra for size, width, by, gap, extra in axes]
        wanted = op.get("output_shape") or [size * by for size, by in zip(image, settings["stride"])]
        excess = [size - target for size, target in zip(full, wanted[-len(image) :])]
        settings["pad"] = _split_pads(op, [greatest(surplus, 0) for surplus in excess])
        settings["out_pad"] = tuple(
            extra + greatest(-surplus, 0) for extra, surplus in zip(settings["out_pad"], excess)
        )
    template, operands = convolution_for(x, 1, bias is not None, True), filter(None, (x, w, bias))
    return op.emit(template, *operands, to_type=op[0].dtype, groups=op.get("group", 1), **settings)


@translates("Col2Im")
def _fold_columns(op: Operator) -> Value:
    image, block = tuple(op.sizes(1, "image_shape")), tuple(op.numbers(2, "block_shape"))
    return op.emit(ops.col2im, op[0], image=image, kernel_size=block, **_geometry(op, block))


def _pool_settings(op: Operator) -> dict[str, Any]:
    kernel = op[0].dims[2:] if op.kind.startswith("Global") else op.attributes["kernel_shape"]
    rounds_up = bool(op.get("ceil_mode")) and not _pads_itself(op) and op.get("auto_pad") != "VALID"
    return window_settings(op, kernel) | {"kernel_size": kernel, "ceil_mode": rounds_up}


@translates("MaxPool", "GlobalMaxPool")
def _max_pool(op: Operator) -> list[Value]:
    settings = _pool_settings(op)
    results = [op.emit(ops.max_pool, op[0], **settings)]
    if op.wants(1):
        settings["column_major"] = bool(op.get("storage_order"))
        results.append(op.emit(ops.max_pool_positions, op[0], to_type=INT64, result=1, **settings))
    return results


@translates("MaxUnpool")
def _max_unpool(op: Operator) -> Value:
    x, kernel = op[0], op.attributes["kernel_shape"]
    axes = slides(x.dims[2:], kernel, **_geometry(op, kernel))
    shape = tuple(op.sizes(2, "output_shape") or (*x.dims[:2], *(axis.covered(0) for axis in axes)))
    zeros = op.step(ops.tensor_expand, op.constant(0, x.dtype), new_shape=(element_count(shape),))
    positions, values = (op.step(ops.batch_flatten, op[k]) for k in (1, 0))
    return op.reshape(op.step(ops.tensor_scatter_elements, zeros, positions, values), shape, 0)


@translates("AveragePool")
def _average_pool(op: Operator) -> Value:
    if op.get("count_include_pad") and op.get("ceil_mode") and max(op.get("dilations") or [1]) > 1:
        message = "ONNX's reference and ONNX Runtime divide differently"
        raise UnsupportedError(f"with dilations, ceil_mode and count_include_pad together, {message}")
    return op.emit(ops.avg_pool, op[0], count_pad=bool(op.get("count_include_pad")), **_pool_settings(op))


@translates("GlobalAveragePool")
def _global_average_pool(op: Operator) -> Value:
    return op.emit(ops.global_avg_pool, op[0])


@translates("LpPool", "GlobalLpPool")
def _lp_pool(op: Operator) -> Value:
    return op.emit(ops.lp_pool, op[0], p=op.get("p", 2), **_pool_settings(op))


@translates("GridSample")
def _grid_sample(op: Operator) -> Value:
    settings = {"padding": op.get("padding_mode", "zeros"), "align_corners": bool(op.get("align_corners"))}
    return op.emit(
        ops.grid_sample, op[0], op[1], mode=op.get("mode", "linear").removeprefix("bi"), **settings
    )


@translates("RoiAlign")
def _roi_align(op: Operator) -> Value:
    coordinates = op.get("coordinate_transformation_mode", "half_pixel" if op.opset >= 16 else "")
    settings = {
        "size": (op.get("output_height", 1), op.get("output_width", 1)),
        "scale": op.get("spatial_scale", 1.0),
        "samples": op.get("sampling_ratio", 0),
        "mode": op.get("mode", "avg"),
        "aligned": coordinates == "half_pixel",
    }
    return op.emit(ops.roi_align, op.widened(), op.widened(1), op[2], to_type=op[0].dtype, **settings)


@translates("DeformConv")
def _deform_conv(op: Operator) -> Value:
    operands = op.widened(), op[1], op.widened(2), op.optional(3), op.optional(4)
    settings = {"groups": op.get("group", 1), "offset_groups": op.get("offset_group", 1)}
    return op.emit(
        ops.deform_conv, *operands, to_type=op[0].dtype, **settings, **_geometry(op, op[1].dims[2:])
    )


def _ratio(number: float) -> Fraction:
    """The simplest fraction that a float32 stands for, so that positions are exact on every target."""
    for limit in (2**8, 2**12, 2**16):
        ratio = Fraction(number).limit_denominator(limit)
        if np.float32(ratio) == np.float32(number):
            break
    return ratio


def _targets(op: Operator, axes: Sequence[int]) -> list[tuple[Size, Size, Size]]:
    """For each resized axis: its new size, and its scale as a numerator and a denominator."""
    lengths = [op[0].dims[axis] for axis in axes]
    declared = next(filter(None, map(op.declared_shape, (1, 2, 3))), None)
    sizes = [declared[axis] for axis in axes] if declared else op.sizes(3, "sizes")
    policy = op.get("keep_aspect_ratio_policy", "stretch")
    if not sizes:
        scales = op.numbers(2 if op.kind == "Resize" and op.opset > 10 else 1, "scales")
        ratios = [_ratio(scale).as_integer_ratio() for scale in scales]
        return [(n if p == q else n * p // q, p, q) for n, (p, q) in zip(lengths, ratios, strict=True)]
    if policy == "stretch":
        return [(size, size, n) for size, n in zip(sizes, lengths, strict=True)]
    wanted = zip(op.numbers(3, "sizes"), (op.length(n, "the aspect ratio") for n in lengths))
    scale = {"not_larger": min, "not_smaller": max}[policy](Fraction(size, n) for size, n in wanted)
    return [(math.floor(scale * n + Fraction(1, 2)), *scale.as_integer_ratio()) for n in lengths]


def _crop_source(length: Size, size: Size, region: Sequence[float]) -> tuple[Size, Size, Size]:
    """`resize`'s source for a region, whose ends are shares of the axis."""
    gaps, unit = greatest(size - 1, 1), math.lcm(*(_ratio(end).denominator for end in region))
    first, last = (int(_ratio(end) * unit) * (length - 1) for end in region)
    return 2 * (last - first), choose(is_equal(size, 1), first + last, 2 * first * gaps), 2 * unit * gaps


@translates("Resize", "Upsample")
def _resize(op: Operator) -> Value:
    x, is_early = op[0], op.kind == "Upsample" or op.opset < 11
    axes = [as_axis(axis, x.rank) for axis in op.get("axes", range(x.rank))]
    coordinates = "asymmetric" if is_early else op.get("coordinate_transformation_mode", "half_pixel")
    crops = coordinates == "tf_crop_and_resize"
    roi = op.numbers(1, "roi") if crops else [0, 1] * len(axes)
    settings = {
        "mode": op.get("mode", "nearest").removeprefix("bi"),
        "rounding": op.get("nearest_mode", "floor" if is_early else "round_prefer_floor"),
        "cubic_a": op.get("cubic_coeff_a", -0.75),
        "exclude_outside": bool(op.get("exclude_outside")),
        "outside": op.get("extrapolation_value", 0.0) if crops else None,
    }
    targets = zip(axes, _targets(op, axes), zip(roi, roi[len(axes) :]))
    changed = [
        (axis, size, p, q, region)
        for axis, (size, p, q), region in targets
        if is_equal(p, q) is not True or (crops and region != (0, 1))
    ]
    # Integers are converted back once, at the end.
    working = x.dtype if is_float(x.dtype) or settings["mode"] == "nearest" else np.dtype("float32")
    for position, (axis, size, p, q, region) in enumerate(changed, 1):
        blur = max(op.length(q, "the scale") / op.length(p, "the scale"), 1.0) if op.get("antialias") else 1.0
        if is_early and settings["mode"] == "nearest":
            settings["rounding"] = "floor" if p >= q else "ceil"
        result, dtype = (0, op[0].dtype) if position == len(changed) else (None, working)
        length = x.dims[axis]
        source = (
            _crop_source(length, size, region) if crops else resize_source(coordinates, length, size, p, q)
        )
        along = {"axis": axis, "size": size, "source": source, "blur": blur}
        x = op.emit(ops.resize, x, result=result, to_type=dtype, **along, **settings)
    return x


def _normalize(op: Operator, template: Any, *others: Value | None, **settings: Any) -> Value:
    return op.emit(
        template, op.widened(), *others, to_type=op[0].dtype, eps=op.get("epsilon", 1e-5), **settings
    )


@translates("Softmax", "LogSoftmax")
def _softmax(op: Operator) -> Value:
    axes = range(op.axis(1), op[0].rank) if op.opset < 13 else [op.axis(-1)]
    template = ops.softmax if op.kind == "Softmax" else ops.log_softmax
    return op.emit(template, op[0], axis=axes[0] if len(axes) == 1 else tuple(axes))


@translates("BatchNormalization")
def _batch_norm(op: Operator) -> list[Value]:
    if not op.get("spatial", 1):
        raise UnsupportedError("pmlang has no batch norm with spatial=0")
    if op.get("training_mode", op.opset < 14 and op.wants(1)):
        results = [(0, op[0].dtype), (1, op[3].dtype), (2, op[4].dtype)]
        settings = {"eps": op.get("epsilon", 1e-5), "momentum": op.get("momentum", 0.9), "unbiased": False}
        return op.emit_many(ops.batch_norm_training, [op.widened(), *op.inputs(1)], results, **settings)
    return [_normalize(op, ops.batch_norm, *op.inputs(1), momentum=op.get("momentum", 0.9))]


@translates("LayerNormalization")
def _layer_norm(op: Operator) -> list[Value]:
    results = [_normalize(op, ops.layer_norm, op[1], op.optional(2), axis=op.axis(-1))]
    if op.wants(1) or op.wants(2):
        settings = {"axes": tuple(range(op.axis(-1), op[0].rank)), "eps": op.get("epsilon", 1e-5)}
        dtype = dtype_of(op.get("stash_type", 1), "its mean")
        results += op.emit_many(ops.moments, [op.widened()], [(1, dtype), (2, dtype)], **settings)
    return results


@translates("RMSNormalization")
def _rms_norm(op: Operator) -> Value:
    return _normalize(op, ops.rms_norm, op[1], axis=op.axis(-1))


@translates("InstanceNormalization")
def _instance_norm(op: Operator) -> Value:
    return _normalize(op, ops.group_norm, op[1], op[2], groups=op[0].dims[1])


@translates("GroupNormalization")
def _group_norm(op: Operator) -> Value | list[Value | None]:
    if op.opset < 21:  # one scale and one bias for each group, not for each channel
        return op.expand()
    return _normalize(op, ops.group_norm, op[1], op[2], groups=op.attributes["num_groups"])


@translates("LpNormalization")
def _lp_norm(op: Operator) -> Value:
    return op.emit(ops.lp_norm, op.widened(), axis=op.axis(-1), p=op.get("p", 2), to_type=op[0].dtype)


@translates("LRN")
def _lrn(op: Operator) -> Value:
    size = op.attributes["size"]
    factors = {"alpha": op.get("alpha", 1e-4), "beta": op.get("beta", 0.75), "bias": op.get("bias", 1.0)}
    return op.emit(ops.lrn, op[0], nsize=size, before=(size - 1) // 2, **factors)


def _activations(op: Operator) -> list[Any]:
    """Those that have settings take the next alpha and beta, while there are any."""
    lists, found = [iter(op.get(f"activation_{name}", ())) for name in ("alpha", "beta")], []
    for name in map(str.lower, op.get("activations", ())):
        defaults = ACTIVATIONS[name].__defaults__ if name in ACTIVATIONS else None
        found.append((name, *map(next, lists, defaults)) if defaults else name)
    return found


def _one_direction(op: Operator, x: Value, direction: int, count: int) -> list[Value]:
    """A recurrent layer's outputs at each step, then its last states."""

    def for_direction(position: int, axis: int = 0) -> Value | None:
        return None if op.optional(position) is None else op.pick(op[position], axis, direction)

    settings = {
        "lengths": op.optional(4),
        "limit": op.get("clip"),
        "reverse": direction == 1 or op.get("direction") == "reverse",
    }
    if activations := _activations(op):
        used = {"RNN": 1, "GRU": 2, "LSTM": 3}[op.kind]
        settings["activations"] = tuple(activations[direction * used :][:used])
    if op.kind == "GRU":
        settings["reset_after"] = bool(op.get("linear_before_reset"))
    if op.kind == "LSTM":
        settings["peepholes"], settings["coupled"] = for_direction(7), bool(op.get("input_forget"))
    shape = x.dims[1], op[2].dims[2]
    states = [
        for_direction(position, op.get("layout", 0))
        or op.step(ops.tensor_expand, op.constant(0, x.dtype), new_shape=shape)
        for position in range(5, 5 + count)
    ]
    operands = [x, for_direction(1), for_direction(2), for_direction(3), *states]
    return op.emit_many(ops.TEMPLATES[op.kind.lower()], operands, [(None, x.dtype)] * (1 + count), **settings)


@translates("RNN", "GRU", "LSTM")
def _recurrent(op: Operator) -> list[Value | None]:
    batch_first = op.get("layout", 0)
    x = op.transpose(op[0], (1, 0, 2)) if batch_first else op[0]
    directions = range(2 if op.get("direction") == "bidirectional" else 1)
    steps, *states = zip(
        *(_one_direction(op, x, direction, 2 if op.kind == "LSTM" else 1) for direction in directions)
    )
    y = op.transpose(op.stack(steps, 1), (2, 0, 1, 3), 0) if batch_first else op.stack(steps, 1, 0)
    return [
        y,
        *(op.stack(state, batch_first, k) if op.wants(k) else None for k, state in enumerate(states, 1)),
    ]
