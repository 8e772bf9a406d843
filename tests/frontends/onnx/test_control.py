"""Loop, Scan and If, against ONNX Runtime."""

import io
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import pmlang as pm
from pmlang.frontends.onnx import from_onnx_as_needed
from pmlang.frontends.onnx.reading import Model
from pmlang.lang.host import host_step
from tests.frontends.onnx.small_models import SOME_SLOW, agree, floats, model_of

TRIP = "b (int64 t, bool c, float[2] v) => (bool d, float[2] u"
ROWS = np.arange(12, dtype=np.float32).reshape(6, 2) / 4


def loops_in(model, **feeds):
    return len(pm.to_program(pm.from_onnx(model), feeds=feeds).program.loops)


@pytest.mark.parametrize("target", SOME_SLOW)
def test_the_number_of_trips_is_data(target):
    body = f"{TRIP}) {{ d = Identity(c) row = Gather(rows, t) u = Add(v, row) }}"
    text = f'g (float[2] x, int64 m) => (float[2] y) {{ y = Loop(m, "", x) <body = {body}> }}'
    model = model_of(text, rows=ROWS)
    run = agree(model, target, *({"x": floats(1, 2), "m": np.array(m)} for m in (3, 0, -2, 6)))
    with pytest.raises(pm.SubscriptError):
        run(x=floats(1, 2), m=np.array(7))


def doubling(rows=""):
    test = "u = Add(v, v) s = ReduceSum<keepdims=0>(u) d = Less(s, limit)"
    body = f"{TRIP}, float[2] r) {{ {test} r = Neg(v) }}" if rows else f"{TRIP}) {{ {test} }}"
    call = f"y{rows and ', z'} = Loop(most, go, x) <body = {body}>"
    return model_of(
        f"g (float[2] x, bool go) => (float[2] y{rows}) {{ {call} }}", most=2**63 - 1, limit=np.float32(99)
    )


@pytest.mark.parametrize("target", SOME_SLOW)
@pytest.mark.parametrize("rows", ["", ", float[?, 2] z"])
def test_a_condition_on_data_ends_a_loop(target, rows):
    starts = [(floats(1, 2), True), (floats(0.01, 0), True), (floats(80, 1), True), (floats(1, 2), False)]
    agree(doubling(rows), target, *({"x": x, "go": np.array(go)} for x, go in starts))


@pytest.mark.parametrize("target", SOME_SLOW)
@pytest.mark.parametrize("rows", ["", ", float[?, 2] z"])
def test_a_loop_that_never_ends_is_an_error(target, rows, monkeypatch):
    monkeypatch.setattr("pmlang.frontends.onnx.operators.control.MAX_EXTENT", 7)
    run = agree(doubling(rows), target, {"x": floats(1, 0), "go": np.array(True)})  # in just 7 trips
    with pytest.raises(pm.SubscriptError, match="the Loop 'y' hasn't ended after 7 trips"):
        run(x=floats(0, 0), go=np.array(True))


def test_a_long_loop_is_one_small_graph():
    body = f"{TRIP}) {{ d = Identity(c) u = Add(v, x) }}"
    model = model_of(f'g (float[2] x) => (float[2] y) {{ y = Loop(m, "", x) <body = {body}> }}', m=10**4)
    assert len(pm.from_onnx(model).nodes) < 40
    agree(model, "cpu", {"x": floats(1, 2)})


def test_a_loop_that_grows_what_it_carries_is_unrolled():
    body = (
        "b (int64 t, bool c, float[?] v) => (bool d, float[?] u) { d = Identity(c) u = Concat<axis=0>(v, x) }"
    )
    text = f'g (float[n] x, int64 m) => (float[?] y) {{ y = Loop(m, "", x) <body = {body}> }}'
    with pytest.raises(pm.UnsupportedError, match=r"are float32.*, so its input 'M' must be known.*'m'"):
        pm.from_onnx(model_of(text))
    model = model_of(text.replace(", int64 m", ""), m=3)
    agree(model, "reference", {"x": floats(1, 2)})
    assert not loops_in(model, x=floats(1, 2))
    assert not any("carried" in name for name in pm.from_onnx(model).nodes)


def test_values_that_trade_places_in_nested_loops():
    pair = "(int64 {0}, bool c{0}, float[2] p{0}, float[2] q{0}) => (bool d{0}, float[2] r{0}, float[2] s{0})"
    inner = f"i {pair.format('j')} {{ dj = Identity(cj) rj = Identity(qj) sj = Add(pj, qj) }}"
    outer = f'o {pair.format("i")} {{ di = Identity(ci) si, ri = Loop(i, "", pi, qi) <body = {inner}> }}'
    call = f'n = Neg(x) y, z = Loop(m, "", x, n) <body = {outer}>'
    text = f"g (float[2] x, int64 m) => (float[2] y, float[2] z) {{ {call} }}"
    agree(model_of(text), "cpu", {"x": floats(1, 2), "m": np.array(5)})


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_scan_takes_any_length(target, tmp_path):
    body = """b (float[2] h, float[2] p, float[2] q) => (float[2] n, float[2] o) {
        a = Mul(h, p) n = Add(a, q) o = Tanh(n) }"""
    settings = """scan_input_axes=[0, 1], scan_input_directions=[0, 1],
        scan_output_axes=[-1], scan_output_directions=[1]"""
    scan = f"last, y = Scan(x, ps, qs) <num_scan_inputs=2, {settings}, body = {body}>"
    model = model_of(
        f"g (float[2] x, float[n, 2] ps, float[2, n] qs) => (float[2] last, float[2, n] y) {{ {scan} }}"
    )
    feeds = [{"x": floats(1, 2), "ps": ROWS[:n], "qs": ROWS[:n].T.copy()} for n in (6, 1, 3)]
    run = agree(model, target, *feeds)
    assert loops_in(model, **feeds[0]) == 1
    stored = pm.pb_load(pm.pb_store(pm.from_onnx(model), tmp_path))
    np.testing.assert_allclose(stored("y", feeds[0]), run(feeds[0])["y"], 1e-6)


def branches(condition, then, otherwise, inputs=""):
    graphs = f"""then_branch = t () => (float[?] a) {{ {then} }},
        else_branch = e () => (float[?] b) {{ {otherwise} }}"""
    text = f"g (float[n] x{inputs}) => (float[?] y) {{ {condition} y = If(c) <{graphs}> }}"
    return model_of(text, zero=np.float32(0), three=3, far=[4], table=floats(1, 2, 3))


IS_POSITIVE = "s = ReduceMin<keepdims=0>(x) c = Greater(s, zero)"


@pytest.mark.parametrize("target", SOME_SLOW)
def test_a_branch_that_is_not_taken_does_not_fail(target):
    model = branches(IS_POSITIVE, "k = Cast<to=7>(x) a = Gather(table, k)", "b = Neg(x)")
    agree(model, target, {"x": floats(2, 1)}, {"x": floats(-1, 50)})


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_branches_may_differ_in_size(target):
    model = branches(IS_POSITIVE, "a = Concat<axis=0>(x, x)", "b = Neg(x)")
    agree(model, target, {"x": floats(2, 1)}, {"x": floats(-1, 5)}, {"x": floats(3, 1)})


def test_a_size_or_a_flag_chooses_the_only_branch_that_is_compiled():
    model = branches("k = Size(x) c = Equal(k, three)", "a = Add(x, table)", "b = Neg(x)")
    agree(model, "cpu", {"x": floats(1, 2, 3)}, {"x": floats(1, 2)})
    model = branches("", "a = Add(x, table)", "b = Neg(x)", ", bool c")
    agree(
        model, "cpu", {"x": floats(1, 2, 3), "c": np.array(True)}, {"x": floats(1, 2), "c": np.array(False)}
    )


def test_a_gradient_passes_through_an_imported_loop():
    body = f"{TRIP}) {{ d = Identity(c) u = Mul(v, x) }}"
    text = (
        f'g (float[2] x) => (float y) {{ p = Loop(m, "", x) <body = {body}> y = ReduceSum<keepdims=0>(p) }}'
    )
    (slope,) = pm.compile(pm.grad(pm.from_onnx(model_of(text, m=3)), "y", ["x"]), ["x_grad"], "cpu")(
        x=floats(1, 2)
    ).values()
    assert slope.tolist() == [4, 32]


class Stepper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x):
        state, states = torch.zeros_like(x[0]), []
        for t in range(x.size(0)):
            state = torch.tanh(self.layer(state) + x[t])
            if bool(state.sum() > 1):
                state = state / 2
            states.append(state)
        return torch.stack(states, 1), torch.cat(states)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_module_that_appends_to_a_list():
    torch.manual_seed(0)
    x, file = ROWS.reshape(3, 2, 2), io.BytesIO()
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps", 1: "batch"}}}
    torch.onnx.export(torch.jit.script(Stepper()), (torch.tensor(x),), file, dynamo=False, **names)
    run = agree(onnx.load_from_string(file.getvalue()), "cpu", {"x": x}, {"x": -ROWS[:, None]})
    assert not any(isinstance(node, host_step) for node in run.graph.nodes.values())


def test_the_command_line_builds_in_a_size_that_decides_a_branch():
    model = branches("k = Size(x) c = Equal(k, three)", "a = Add(x, table)", "b = Neg(x)")
    graph, _ = from_onnx_as_needed(Model(model, Path("net.onnx")), {"n": (2,)}, {})
    assert graph["y"].dims == (2,)
