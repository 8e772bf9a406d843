"""Arrays lie on the device at their own width, and programs share their weights."""

import gc
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import pmlang as pm
from pmlang.api import specialisation
from pmlang.backends.gpu.device import GpuDevice
from pmlang.models.llama import quantised
from pmlang.ops.quantization import nibble_at
from tests.backends.gpu.strict import StrictDevice

ROWS, COLUMNS = 48, 512
NARROW = [*map(np.dtype, ["bool", "int8", "uint16", "float16", ml_dtypes.bfloat16])]


@pytest.fixture(scope="module")
def strict():
    return StrictDevice()


def layer(rng, form):
    """A linear layer over `n` rows, its matrix in float32, and the bytes that it is stored in."""
    matrix = rng.standard_normal((ROWS, COLUMNS))
    with pm.Node(name="layer") as graph:
        n = pm.parameter("n")
        i, o, k = pm.indices(n, ROWS, COLUMNS)
        if form in (8, 4):
            stored = codes, scales = quantised(matrix, form, 32)
            held = pm.state("codes", codes)
            steps = held[o, k] if form == 8 else nibble_at(held, (o, k), 1, 32) - 8
            weight = pm.cast("float32", steps) * pm.cast("float32", pm.state("scales", scales)[o, k // 32])
            if form == 4:
                pairs = codes.reshape(ROWS, -1, 1, 16).astype(int)
                codes = np.concatenate([pairs % 16, pairs // 16], 2).reshape(ROWS, COLUMNS) - 8
            matrix = codes * np.float32(scales).repeat(32, 1)
        else:
            stored = (matrix := matrix.astype(form),)
            weight = pm.cast("float32", pm.state("w", matrix)[o, k])
        pm.output("y")[i, o] = pm.sum([k], pm.input("x", shape=(n, COLUMNS))[i, k] * weight)
    return graph, np.float32(matrix), sum(array.nbytes for array in stored)


@pytest.fixture
def runners(monkeypatch):
    """Those that are made during a test, for as long as they live."""
    made, load = weakref.WeakSet(), GpuDevice.load
    monkeypatch.setattr(GpuDevice, "load", lambda *arguments: made.add(runner := load(*arguments)) or runner)
    return made


def weight_bytes(runners):
    return sum(buffer.size for buffer in {buffer for runner in runners for buffer in runner._held.values()})


@pytest.mark.parametrize("form", ["float16", "bfloat16", 8, 4])
def test_one_narrow_copy_serves_a_row_and_a_tile(strict, minimal_gpu, rng, form, runners):
    graph, matrix, size = layer(rng, form)
    exe = pm.compile(graph, target=minimal_gpu if form in ("float16", 4) else strict.imitate())
    for rows in (1, 20):
        x = rng.standard_normal((rows, COLUMNS), np.float32)
        np.testing.assert_allclose(exe(x=x)["y"], x @ matrix.T, atol=2e-4)
    assert exe.compilations == 2 and "tile" in str(exe.kernels[0].schedule)
    assert weight_bytes(runners) == size


def test_narrow_filters_are_packed_at_their_own_width(gpu, rng, runners):
    codes, scales = rng.integers(-99, 99, (64, 32, 3, 3), np.int8), rng.random(64, np.float32)
    with pm.Node(name="convolution") as graph:
        o, i, j, c, r, s = pm.indices(64, 4, 4, 32, 3, 3)
        weight = pm.cast("float32", pm.state("codes", codes)[o, c, r, s]) * pm.state("scales", scales)[o]
        pm.output("y")[o, i, j] = pm.sum([c, r, s], pm.input("x", shape=(32, 6, 6))[c, i + r, j + s] * weight)
    exe, x = pm.compile(graph, target=gpu), rng.standard_normal((32, 6, 6), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    np.testing.assert_allclose(
        exe(x=x)["y"], np.einsum("cijrs,ocrs,o->oij", windows, codes, scales), atol=2e-3
    )
    assert weight_bytes(runners) == codes.nbytes + scales.nbytes


def test_a_packed_weight_is_uploaded_once_and_replaced_for_one_executable_only(gpu, rng, runners):
    graph, matrix, size = layer(rng, "float32")
    exe, other = pm.compile(graph, target=gpu), pm.compile(graph, target=gpu)
    inputs = [gpu.put(rng.standard_normal((rows, COLUMNS), np.float32)) for rows in (20, 33)]
    with mock.patch.object(gpu, "upload", wraps=gpu.upload) as upload:
        for x in inputs:
            exe(x=x)
    assert exe.compilations == 2 and upload.call_count == 1 and weight_bytes(runners) == size
    other(x=inputs[0])
    exe.state["w"] = -matrix
    for x in inputs:
        np.testing.assert_allclose(exe(x=x)["y"], x.numpy() @ -matrix.T, atol=2e-4)
    np.testing.assert_allclose(other(x=inputs[0])["y"], inputs[0].numpy() @ matrix.T, atol=2e-4)


def test_a_constant_that_is_edited_is_uploaded_again(gpu):
    table, executables = np.arange(40, dtype=np.float32), []
    for _ in range(2):
        with pm.Node(name="shifted") as graph:
            pm.output("y").write(pm.input("x", shape=40) + pm.variable(table))
        executables.append(pm.compile(graph, target=gpu))
        np.testing.assert_array_equal(executables[-1](x=np.zeros(40, np.float32))["y"], table)
        table += 1


def test_an_upload_that_fails_is_made_by_the_next_call(gpu, rng):
    graph, matrix, _ = layer(rng, "float32")
    exe, x = pm.compile(graph, target=gpu), np.ones((1, COLUMNS), np.float32)
    with mock.patch.object(gpu, "upload", side_effect=pm.DeviceError("full")), pytest.raises(pm.DeviceError):
        exe(x=x)
    np.testing.assert_allclose(exe(x=x)["y"], x @ matrix.T, atol=2e-4)


def test_what_an_executable_keeps_is_bounded_in_bytes(gpu, monkeypatch, runners):
    monkeypatch.setattr(specialisation, "MAX_SPARE_BYTES", 1 << 20)
    with pm.Node(name="doubled") as graph:
        pm.output("y").write(pm.input("x") * 2)
    exe = pm.compile(graph, target=gpu)
    for rank in range(1, 7):
        assert (exe(x=np.ones((1,) * rank + (1 << 16,), np.float32))["y"] == 2).all()
    gc.collect()
    kept = [sum(runner.footprint.values()) for runner in runners]
    assert kept == [1 << 19] * 4  # the latest, the one before it, and a megabyte of others


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_threads_write_parts_of_one_word(strict, minimal_gpu, rng, dtype):
    x, ids = rng.integers(0, 3, (7, 9)).astype(dtype), rng.integers(0, 5, 63).astype(np.int32)
    with pm.Node(name="parts") as graph:
        source, rows = pm.input("x", shape=(7, 9)), pm.state("rows", shape=(7, 9))
        i, j = pm.indices(7, 9)
        pm.output("turned")[j, i] = source[i, j]
        pm.output("copied").write(source)
        pm.scatter_add(pm.output("totals", shape=5), [pm.input("ids", shape=63)[9 * i + j]], source[i, j])
        with pm.loop(1, 6) as t:
            rows[t, j] = pm.maximum(rows[t - 1, 8 - j], rows[t, j])
    names, feeds = ["turned", "copied", "totals", "rows"], {"x": x, "ids": ids, "rows": x}
    device = minimal_gpu if dtype.itemsize == 2 else strict.imitate(backwards=True)
    found = pm.compile(graph, names, target=device)(feeds)
    for name, expected in pm.compile(graph, names, target="reference")(feeds).items():
        np.testing.assert_array_equal(found[name], expected, strict=True)
    assert device.put(np.zeros(4096, dtype)).buffer.size == 4096 * dtype.itemsize
