"""ONNX leaves the generator open, so draws are checked by their distribution."""

import numpy as np
import pytest
from scipy import stats

import pmlang as pm
from tests.frontends.onnx.small_models import floats, model_of

COUNT, UNLIKELY = 20_000, 1e-4


def compiled(body, outputs="float[n] y", target="cpu", **weights):
    return pm.compile(
        pm.from_onnx(model_of(f"g (float[n] x) => ({outputs}) {{ {body} }}", **weights)), target=target
    )


@pytest.mark.parametrize(
    ("call", "law"),
    [
        ("RandomUniformLike<low=-1.0, high=3.0>(x)", stats.uniform(-1, 4)),
        (f"RandomNormal<mean=2.0, scale=0.5, shape=[{COUNT}], seed=3.0>()", stats.norm(2, 0.5)),
    ],
)
def test_each_operator_and_each_call_draws_anew(call, law):
    run = compiled(f"y = {call} z = {call}", "float[n] y, float[n] z")
    x = np.zeros(COUNT, np.float32)
    draws = [*run(x=x).values(), *run(x=x).values()]
    assert all(stats.kstest(sample, law.cdf).pvalue > UNLIKELY for sample in draws)
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 4 / COUNT**0.5
    np.testing.assert_array_equal(run(x=x, random_calls=0)["y"], draws[0])


def test_classes_are_drawn_by_their_logits():
    shares = floats(0.1, 0, 0.6, 0.3)
    run = compiled(
        f"l = Log(x) m = Unsqueeze(l, first) y = Multinomial<sample_size={COUNT}>(m)",
        "int32[1, ?] y",
        first=[0],
    )
    counts = np.bincount(run(x=shares)["y"][0])
    assert counts[1] == 0
    assert stats.chisquare(counts[[0, 2, 3]], np.array([0.1, 0.6, 0.3]) * COUNT).pvalue > UNLIKELY


def test_a_loop_that_draws_until_it_is_lucky_keeps_the_draws_that_ended_it():
    trip = "r = RandomUniform<shape=[1]>() d = Greater(r, rare)"
    body = f"b (int64 t, bool c) => (bool d, float[1] r) {{ {trip} }}"
    run = compiled(f'y = Loop("", yes) <body = {body}>', "float[?, 1] y", yes=True, rare=np.float32(0.1))
    for _ in range(3):
        draws = run(x=floats(0))["y"].ravel()
        assert len(set(draws)) == len(draws)
        assert (draws > 0.1).tolist() == [True] * (len(draws) - 1) + [False]
