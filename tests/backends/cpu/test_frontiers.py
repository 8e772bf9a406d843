"""Masks that compare indices with a scalar from data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pmlang as pm
from pmlang.backends.cpu.runtime import memory
from pmlang.backends.planning.plan import format_nests
from tests.backends.cpu.conftest import poisoned
from tests.templates import normal


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan(monkeypatch):
    monkeypatch.setattr(memory, "allocate", poisoned)


@pytest.mark.parametrize(
    ("queries", "window"),
    [
        (1, None),
        (5, 40),
        *(pytest.param(*own, marks=pytest.mark.slow) for own in [(1, 9), (70, None), (400, 99)]),
    ],
)
def test_attention_to_a_cache_whose_other_places_hold_nan(queries, window):
    q, k, v = normal(2, 4, queries, 40), normal(2, 2, 500, 40), normal(2, 2, 500, 24)
    with pm.Node(name="attending") as graph:
        operands = [pm.input(name, array.shape) for name, array in zip("qkv", (q, k, v))]
        pm.attention_to_cache(*operands, pm.input("position"), pm.output("y"), window=window)
    exe = pm.compile(graph, target="cpu")
    for position in (0, 1, 31, 32, 67, 500 - queries):
        behind = np.arange(queries)[:, None] + position - np.arange(500)
        seen = (behind >= 0) & (behind < (window or 500))
        expected = F.scaled_dot_product_attention(*map(torch.tensor, (q, k, v, seen)), enable_gqa=True)
        keys, values = (np.where(seen.any(0)[:, None], own, np.nan) for own in (k, v))
        y = exe(q=q, k=keys, v=values, position=np.int32(position))["y"]
        np.testing.assert_allclose(y, expected, atol=1e-5)
    nests = format_nests(exe.program, exe.device.backend).split("\nkernel ")
    assert all("frontier" in nest for nest in nests if " = k," in nest or " = v," in nest)


@pytest.mark.slow
def test_an_open_number_of_queries():
    k, v = normal(1, 2, 300, 40), normal(1, 2, 300, 24)
    with pm.Node(name="attending") as graph:
        q, caches = (
            pm.input("q", (1, 4, pm.parameter("n"), 40)),
            [pm.input("k", k.shape), pm.input("v", v.shape)],
        )
        pm.attention_to_cache(q, *caches, pm.input("position"), pm.output("y"))
    exe = pm.compile(graph, target="cpu", dynamic=["n"])
    for queries, position in [(2, 0), (7, 60), (13, 287), (300, 0), (65, 31)]:
        feeds = {"q": normal(1, 4, queries, 40), "k": k, "v": v, "position": np.int32(position)}
        np.testing.assert_allclose(exe(feeds)["y"], graph("y", feeds), atol=1e-5)
    assert exe.compilations == 1


@pytest.mark.parametrize(
    "dtype", ["int64", *(pytest.param(own, marks=pytest.mark.slow) for own in ("int8", "int32"))]
)
def test_any_scalar_and_a_reader_without_the_mask(dtype):
    x, w = normal(100, 30), normal(30)
    with pm.Node(name="prefix") as graph:
        a, b, count = pm.input("x", x.shape), pm.input("w", w.shape), pm.input("count", dtype=dtype)
        i, k = pm.indices(100, 30)
        first, second = pm.sum([k], a[i, k] * b[k]), pm.max([k], a[i, k])
        pm.output("spread").write(
            pm.sum([i], pm.where(i < count, first, 0)) / pm.max([i], pm.where(i < count, first, 1))
        )
        pm.output("later").write(pm.sum([i], pm.where(count <= i, second, 0)))
        pm.output("all").write(pm.min([i], second))
    exe = pm.compile(graph, target="cpu")
    for count in (np.iinfo(dtype).min, -1, 0, 37, 100, np.iinfo(dtype).max):
        for name, result in exe(x=x, w=w, count=count).items():
            np.testing.assert_allclose(result, graph(name, x=x, w=w, count=count), 1e-5, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_schedule(seed, wayward_device):
    queries, window = [1, 5, 70][seed % 3], [None, 30][seed // 6]
    feeds = {"q": normal(1, 4, queries, 40), "k": normal(1, 2, 130, 40), "v": normal(1, 2, 130, 24)}
    with pm.Node(name="attending") as graph:
        operands = [pm.input(name, array.shape) for name, array in feeds.items()]
        pm.attention_to_cache(*operands, pm.input("position"), pm.output("y"), window=window)
    with wayward_device(seed, [16, 32, 64][seed // 2 % 3]) as device:
        exe = pm.compile(graph, target=device)
        for position in map(np.int32, (0, 33, 130 - queries)):
            expected = graph("y", feeds, position=position)
            np.testing.assert_allclose(exe(feeds, position=position)["y"], expected, atol=1e-5)
