"""A loop's body is compiled once, and runs on each trip."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang import ops
from pmlang.backends.genesys import compile_graph, run_words
from pmlang.errors import LimitError
from tests.backends.genesys.graphs import array_of, cosine, executed, on_chip


def weights(name, *shape, gain=1.0):
    rng = np.random.default_rng([len(name), *shape])
    return pm.state(name, (gain * rng.normal(size=shape) / np.sqrt(shape[-1])).astype("f"))


def feeds_for(graph):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=graph.nodes["x"].shape).astype("f")}


def recurrent(kind, steps, batch=1, units=24, layers=1, **options):
    rows = units * {"rnn": 1, "gru": 3, "lstm": 4}[kind]
    with pm.Node(name=kind) as graph:
        x = pm.input("x", (steps, batch, units), dtype="float32")
        for layer in range(layers):
            tables = [
                weights(f"w{layer}", rows, units),
                weights(f"rr{layer}", rows, units),
                weights(f"b{layer}", 2 * rows),
            ]
            names = [f"{state}{layer}" for state in "hc"[: 1 + (kind == "lstm")]]
            first = [weights(f"first_{name}", batch, units) for name in names]
            y = pm.output("y") if layer == layers - 1 else pm.temp()
            getattr(ops, kind)(x, *tables, *first, y, *map(pm.output, names), name=f"layer{layer}", **options)
            x = y
    return graph


def looping(body, steps=5, shape=(20,), first=0):
    """`body(t, x, y, h)` is one trip, over sequences `x` and `y` and a carried `h`."""
    row = [slice(None)] * len(shape)
    with pm.Node(name="looping") as graph:
        x, y = pm.input("x", (steps, *shape), dtype="float32"), pm.output("y", (steps, *shape))
        h = pm.temp("h", shape=shape)
        y.write(0.5 * x)
        h.write(x[(0, *row)] * 0.25)
        with pm.loop(first, steps - 1) as t:
            body(t, x, y, h)
        pm.output("last").write(h * 2)
    return graph


def filtering(t, x, y, h):
    y[t, :] = 0.6 * y[t - 1, :] - 0.3 * y[t - 2, :] + x[t, :]


def diffusing(t, x, y, h):
    i, j = pm.index(1, 7), pm.index(1, 38)
    h[i, j] = 0.25 * (h[i - 1, j] + h[i + 1, j] + h[i, j - 1] + h[i, j + 1]) + 0.1 * x[t, i, j]


def timed_by_the_counter(t, x, y, h):
    h.write(pm.tanh(h * (1 + 0.1 * t) + pm.where(t > 1, x[t, :], 0.5)))
    y[t, 2:9] = h[2:9]


def transposing(t, x, y, h):
    i, j = pm.indices(20, 20)
    y[t, i, j] = h[i, j] * x[t, i, j]
    h[i, j] = h[j, i] * 0.9 + x[t, i, j]


def attending(t, x, y, h):
    k, i = pm.indices(5, 20)
    shares = pm.exp(0.1 * pm.sum([i], x[k, i] * h[i]))
    h[i] = pm.sum([k], shares * x[k, i]) / pm.sum([k], shares) + x[t, i]
    y[t, i] = h[i]


def picking(t, x, y, h):
    (i,) = pm.indices(20)
    h[i] = pm.tanh(weights("w", 20, 20) @ h)[i] + x[pm.argmax([i], h[i] * 0 + i % 3), i]
    y[t, i] = pm.atan2(h[i], 1 + x[t, i] * x[t, i])


def on_the_host(t, x, y, h):
    h.write(pm.atan2(h + pm.tanh(x[t, :] * h), 2.0))


def stacked_layers(t, x, y, h):
    o, k = pm.indices(20, 20)
    h[o] = pm.tanh(pm.sum([k], weights("w", 5, 20, 20, gain=3)[t, o, k] * h[k]))


def stopping(t, x, y, h):
    h.write(h + x[t, :])
    pm.break_if(t >= 2)


ON_CHIP = {
    "lstm": lambda: recurrent("lstm", 4, batch=3),
    "two layers": lambda: recurrent("gru", 3, layers=2),
    "backwards": lambda: recurrent("rnn", 5, reverse=True),
    "filter": lambda: looping(filtering, 7, first=2),
    "stencil": lambda: looping(diffusing, 4, (9, 40)),
    "counter": lambda: looping(timed_by_the_counter),
    "transposed": lambda: looping(transposing, 4, (20, 20)),
    "attention": lambda: looping(attending),
}


def checked(graph, config=None, least=0.998):
    feeds = feeds_for(graph)
    run = executed(graph, feeds, config)
    for name, got in run.outputs.items():
        assert cosine(got, graph(name, feeds)) > least, name
    return run


@pytest.mark.parametrize("build", ON_CHIP.values(), ids=ON_CHIP)
def test_the_trips_need_no_host(build):
    run = checked(build())
    repeated = [layer for layer in run.layers if layer.trip is not None]
    assert repeated[-1].trip > 0
    assert not any(layer.host_steps for layer in repeated if layer.trip)


@pytest.mark.parametrize("body", [picking, on_the_host])
def test_the_host_works_on_each_trip(body):
    graph = looping(body)
    run, described = checked(graph), compile_graph(graph).emit("json")
    assert len(run.host_steps) >= 5 * (in_loop := sum("loop" in step for step in described["host_steps"])) - 1
    assert in_loop > 0


@pytest.mark.parametrize("body", [stacked_layers, stopping])
def test_trips_that_differ_are_unrolled(body):
    assert all(layer.trip is None for layer in checked(looping(body)).layers)


def test_a_4_bit_design_leaves_the_gates_to_the_host():
    graph = recurrent("rnn", 4)
    feeds = feeds_for(graph)
    run = compile_graph(graph, array_of(8, DATA_WIDTH=4), samples=[feeds], tolerance=1).simulate(feeds)
    assert cosine(run.outputs["y"], graph("y", feeds)) > 0.95


def test_every_trip_is_counted_and_the_weights_are_loaded_once():
    programs = [compile_graph(recurrent("lstm", steps, units=128)) for steps in (100, 200)]
    assert len(programs[0].codelets) == len(programs[1].codelets) < 10
    short, long = (program.simulate() for program in programs)
    assert long.macs == 2 * short.macs == 200 * 2 * 4 * 128**2
    for figure in (on_chip, lambda run: run.energy_pj):
        assert figure(long) == pytest.approx(2 * figure(short), rel=0.05)
    assert (long.dram_bytes - short.dram_bytes) / 100 < 4 * 128**2 / 2
    assert max(group.repeats for group in long.groups) >= 200
    assert programs[1].emit("json")["loops"] == [
        {"trips": 200, "instance_ids": list(range(2, len(programs[1].codelets) + 1))}
    ]


def test_the_words_alone_take_as_long():
    program = compile_graph(recurrent("gru", 9, batch=2))
    assert sum(block.cycles for block in run_words(program.words)) == on_chip(program.simulate())


def test_too_many_trips_are_refused():
    with pytest.raises(LimitError, match="use fewer trips"):
        compile_graph(recurrent("lstm", 10**6))


@settings(max_examples=10, derandomize=True, deadline=None)
@given(
    st.integers(2, 5),
    st.sampled_from([(), (3,), (2, 37)]),
    st.sampled_from([1, -1, 2]),
    st.integers(0, 2),
    st.booleans(),
)
def test_integer_recurrences_are_exact(trips, shape, stride, lag, is_swapped):
    size, row = 2 * trips + 4, [slice(None)] * len(shape)
    with pm.Node(name="exact") as graph:
        x, y = pm.input("x", (size, *shape), dtype="int32"), pm.output("y", (size, *shape), dtype="int32")
        a, b = (pm.output(name, shape, dtype="int32") for name in "ab")
        y.write(x + 1)
        a.write(x[(0, *row)])
        b.write(x[(1, *row)])
        first = size - 3 if stride < 0 else 2
        with pm.loop(first, first + stride * (trips - 1), stride) as t:
            old = a + 0
            y[(t, *row)] = pm.maximum(y[(t - lag * (1 if stride > 0 else -1), *row)] - x[(t, *row)], b)
            a.write(b if is_swapped else a + y[(t, *row)])
            b.write(old if is_swapped else b - old)
    feeds = {"x": np.random.default_rng(trips).integers(-99, 99, (size, *shape), np.int32)}
    for name, got in compile_graph(graph, array_of(8)).simulate(feeds).outputs.items():
        np.testing.assert_array_equal(got, graph(name, feeds), name)
