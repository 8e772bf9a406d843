"""Scalar loops whose trips wait for each other, against the same statements in Python."""

import random

import numpy as np
import pytest

import pmlang as pm

SIZE = 24


class InPython:
    where, minimum, maximum = staticmethod(np.where), np.minimum, np.maximum

    @staticmethod
    def leave(condition):
        return condition


class InPmlang:
    where, minimum, maximum = map(staticmethod, (pm.where, pm.minimum, pm.maximum))

    @staticmethod
    def leave(condition):
        pm.break_if(condition)


def trip(seed, library, t, arrays):
    """One trip of a body that the seed chooses. It gives whether the loop ends."""
    chance = random.Random(seed)
    x, y, best, at, ids = arrays

    def element():
        near = t + chance.randint(-1, 1)
        return chance.choice([(x, near), (x, near), (x, near), (y, near), (best, 0), (x, at[0])])

    def value():
        (one, first), (other, second) = element(), element()
        a, b = one[first], other[second]
        extremes = [library.minimum(library.minimum(y[t], a), b), library.maximum(a, b)]
        return chance.choice([a, a - 0.5 * b, 0.3 * a + b, *extremes])

    for _ in range(chance.randint(1, 4)):
        kind, (array, place), new = chance.randrange(7), element(), value()
        if kind == 0 and library.leave(new > chance.choice([0.8, 1.2])):
            return True
        if kind == 1:
            is_record = new < best[0]
            at[0] = library.where(is_record, ids[t], at[0])
            best[0] = library.where(is_record, new, best[0])
        elif kind == 2:
            low, high = library.minimum(x[t], x[t + 1]), library.maximum(x[t], x[t + 1])
            x[t], x[t + 1] = low, high
        else:
            array[place] = new
    return False


def check(seed):
    rng, ends = np.random.default_rng(seed), (1, SIZE - 2, 1) if seed % 3 else (SIZE - 2, 1, -1)
    arrays = {"x": rng.random(SIZE), "y": rng.random(SIZE), "best": np.ones(1), "at": np.zeros(1, np.int64)}
    arrays["ids"] = rng.permutation(SIZE)
    arrays["y"][rng.integers(4 * SIZE) :][:1] = np.nan
    with pm.Node(name="recurrence") as graph:
        states = [pm.state(name, values.copy()) for name, values in arrays.items()]
        with pm.loop(0, 1), pm.loop(*ends) as t:
            trip(seed, InPmlang, t, states)
    results = pm.compile(graph, list(arrays), "cpu")()
    for _ in range(2):
        any(trip(seed, InPython, t, arrays.values()) for t in range(ends[0], ends[1] + ends[2], ends[2]))
    for name, expected in arrays.items():
        np.testing.assert_allclose(results[name], expected, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("seed", range(12))
def test_random_recurrences_agree_with_python(seed):
    check(seed)


@pytest.mark.slow
def test_many_more_recurrences_agree_with_python():
    for seed in range(12, 400):
        check(seed)


def test_a_chaotic_recurrence_rounds_as_written():
    with pm.Node(name="henon") as graph:
        x = pm.state("x", np.zeros(200))
        with pm.loop(2, 199) as t:
            x[t] = 1 - 1.4 * x[t - 1] * x[t - 1] + 0.3 * x[t - 2]
    expected = [0.0, 0.0]
    for _ in range(198):
        expected.append(1 - 1.4 * expected[-1] * expected[-1] + 0.3 * expected[-2])
    assert pm.compile(graph, target="cpu")()["x"].tolist() == expected


@pytest.mark.parametrize("count", [5, 70])
def test_searches_that_have_ended_read_no_further(count):
    """Past its end, each search's position is out of range."""
    with pm.Node(name="walks") as graph:
        after, at = pm.input("after", shape=8), pm.state("at", np.arange(count) % 8)
        steps = pm.output("steps", shape=count)
        with pm.loop(0, count - 1) as walker, pm.loop(0, 99):
            following = after[at[walker]]
            at[walker] = following
            pm.break_if(following > 7)
            steps[walker] += following + 1
    steps = pm.compile(graph, target="cpu")(after=np.arange(1, 9))["steps"]
    assert steps.tolist() == [sum(range(first % 8 + 2, 9)) for first in range(count)]
