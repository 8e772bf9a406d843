import numpy as np
import pytest

import pmlang as pm
from pmlang.api.targets import devices_for
from pmlang.backends.cpu.repeating import Repeater
from pmlang.backends.gpu import repeating as gpu_repeating
from pmlang.backends.kernel import row_blocks
from pmlang.backends.kernel.row_blocks import BLOCK, BlockPlan

sp = pm.sparse


def cloud(rng, rows):
    side = int((2 * rows) ** (1 / 3)) + 2
    sites = np.int32(np.unravel_index(rng.permutation(2 * side**3)[:rows], (2, side, side, side))).T
    return {"x.coords": sites, "x.features": np.float32(rng.normal(size=(rows, 2)))}


def assert_serves_every_size(graph, target, rng, monkeypatch, sizes=(40, BLOCK, BLOCK + 1, 9000, 7)):
    compiled = pm.compile(graph, target=target)
    compiled(cloud(rng, 100))
    sources = [each.source for each in compiled.kernels]
    monkeypatch.setattr(row_blocks, "make_plan", lambda *_: pytest.fail("kernels were generated again"))
    for rows in sizes:
        given = cloud(rng, rows)
        got = compiled(given)
        assert [each.source for each in compiled.kernels] == sources
        for (name, found), wanted in zip(got.items(), graph(list(got), given)):
            tolerance = 2e-4 * np.abs(wanted).max()
            np.testing.assert_allclose(found, wanted, atol=tolerance, err_msg=name, strict=True)


def weight(rng, name, *shape):
    return pm.state(name, np.float32(rng.normal(0, 0.3, shape)))


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_network_is_generated_once(target, rng, monkeypatch):
    with pm.Node(name="network") as graph:
        x = sp.subm_conv3d(sp.input("x", 2), weight(rng, "a", 3, 3, 1, 3, 2))
        down = sp.conv3d(sp.cat(x, sp.activation(x, "relu")), weight(rng, "b", 4, 2, 2, 2, 6), stride=2)
        sp.output("y", sp.conv_transpose3d(down, weight(rng, "c", 2, 2, 2, 2, 4), stride=2))
    assert_serves_every_size(graph, target, rng, monkeypatch)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_mean_and_a_softmax_over_rows_and_their_gradients(target, rng, monkeypatch):
    with pm.Node(name="statistics") as graph:
        y = sp.conv3d(sp.input("x", 2), weight(rng, "w", 2, 2, 1, 1, 2), stride=2)
        r, c = pm.indices(*y.features.dims)
        mean, shares = pm.output("mean"), pm.output("shares")
        mean[c] = pm.sum(r, y.features[r, c] + 1) / y.rows
        powers = pm.exp(y.features[r, c] - pm.stop_gradient(pm.max(r, y.features[r, c])))
        shares[r, c] = powers / pm.sum(r, powers)
        pm.output("loss").write(pm.sum([r, c], shares[r, c] * y.features[r, c] * mean[c]))
    assert_serves_every_size(pm.grad(graph, "loss", ["w", "x.features"]), target, rng, monkeypatch)


def test_global_pooling_and_its_gradient(rng, monkeypatch):
    with pm.Node(name="pooling") as graph:
        y = sp.linear(sp.input("x", 2), weight(rng, "w", 3, 2))
        b, c = pm.indices(2, 3)
        pm.output("loss").write(
            pm.sum([b, c], sp.global_pool(y, "max", 2)[b, c] * sp.global_pool(y, "avg", 2)[b, c])
        )
    assert_serves_every_size(pm.grad(graph, "loss", "w"), "cpu", rng, monkeypatch, (30, 60_000))


def test_what_needs_row_numbers_falls_back_to_capacities(rng):
    with pm.Node(name="search") as graph:
        x = sp.input("x", 2)
        r, c = pm.indices(*x.features.dims)
        pm.output("y")[c] = pm.argmax(r, x.features[r, c])
        sp.output("same", x)
    compiled = pm.compile(graph, target="cpu")
    for rows in (5, 6000):
        given = cloud(rng, rows)
        np.testing.assert_array_equal(compiled(given)["y"], given["x.features"].argmax(0))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, r, n: x[r] / n,
        lambda x, r, n: pm.sum(r, x[r] + 1) * (1 / n),
        lambda x, r, n: x[r] - x[n - 1],
        lambda x, r, n: x[r] - x[0],
        lambda x, r, n: pm.where(r < 5, x[r], 0),
        lambda x, r, n: x[r] * r,
        lambda x, r, n: x[n - 1 - r],
    ],
)
def test_a_program_that_could_tell_its_rows_apart_is_refused(formula):
    def bound(prime):
        rows = prime * BLOCK
        with pm.Node(name="leak") as graph:
            pm.output("y").write(formula(pm.input("x", (rows,)), *pm.indices(rows), rows))
        return pm.to_program(graph).program

    mark, other = row_blocks.primes(2)
    with pytest.raises(pm.UnsupportedError, match="a block of rows at a time"):
        BlockPlan(bound(mark), bound(other), [mark], Repeater(*devices_for("cpu")))


def test_a_table_may_not_reach_past_the_real_rows():
    with pm.Node(name="mixed") as graph:
        x = sp.input("x", 2)
        coarse = sp.pool3d(x)
        (r,) = pm.indices(x.rows)
        pm.output("y")[r] = coarse.features[x.coords[r, 1], 0]
    given = {"x.coords": [[0, 0, 0, 0], [0, 9_000_000, 0, 0]], "x.features": np.ones((2, 2), np.float32)}
    with pytest.raises(pm.SubscriptError, match="names row 9000000 of an array with 2 rows"):
        pm.compile(graph, target="cpu")(given)


def test_the_gpu_reads_an_absent_row_inside_the_real_buffer():
    """Kernels do load under a guard that fails, and only the first row of a gathered array surely exists."""
    (mark,), (device,) = row_blocks.primes(1), devices_for("gpu")
    with pm.Node(name="gather") as graph:
        x, rows = pm.input("x", (mark * BLOCK,)), pm.input("rows", (4,), dtype="int32")
        (k,) = pm.indices(4)
        pm.output("y")[k] = x[rows[k]]
    program = pm.to_program(graph).program
    runner = BlockPlan(program, program, [mark], gpu_repeating.Repeater(device)).runner({mark: 1})
    runner.hold({})
    feeds = {"x": np.arange(7, 7 + BLOCK, dtype=np.float32), "rows": np.int32([2, -1, 0, 1])}
    _, kept = runner.run(feeds | {row_blocks.block_count(mark).name: np.int32([1])}, [], ["y"])
    with pytest.raises(pm.SubscriptError):
        device.wait()
    assert np.asarray(kept["y"]).tolist() == [9, 7, 7, 8]
