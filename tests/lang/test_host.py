import pickle

import numpy as np
import pytest

import pmlang as pm


@pytest.fixture
def graph():
    with pm.Node(name="host") as graph:
        yield graph


def test_functions_attributes_and_calls_are_deferred(graph):
    text = pm.placeholder("text")
    shout = pm.str_format("{}{mark}", text.upper(), mark="!")
    root = pm.import_("math").sqrt(pm.int_("16"))
    nested = pm.identity({"items": [text, (pm.pow_(2, 3, name="eight"),)]})
    assert graph([shout, root, nested, "eight"], text="hi") == ("HI!", 4.0, {"items": ["hi", (8,)]}, 8)
    assert graph(pm.contains(text, "h"), text="hi") is True


def test_python_code_sees_arrays_and_feeds_formulas(graph):
    x, i = pm.input("x", shape=3), pm.index(0, 2)
    ordered = pm.nodeop(np.sort)(x[i] * -1)
    assert graph(ordered[i] + x[i], x=[2, 3, 1]).tolist() == [-1, 1, 0]
    with pytest.raises(pm.UnsupportedError, match=r"runs Python \(sort\)"):
        pm.Lower({})(graph)


def test_a_constant_sequence_slices_unpacks_and_reverses(graph):
    letters = pm.variable("abc")
    first, _, last = letters
    assert graph([first, last, letters[1:], *reversed(letters)]) == ("a", "c", "bc", "c", "b", "a")
    assert graph(reversed(letters)) == "cba"
    assert graph(pm.variable([1]) + pm.variable([2, 3])) == [1, 2, 3]


@pytest.mark.parametrize("default", [True, 1j, "text", object()])
def test_a_parameter_returns_its_default_as_it_is(graph, default):
    assert graph(pm.parameter(default=default)) is default


def test_a_parameter_refuses_a_sequence():
    with pytest.raises(TypeError, match="scalar"):
        pm.parameter("p", default=[1, 2])


def test_a_predicate_evaluates_one_branch(graph):
    chosen = pm.predicate(pm.placeholder("flag"), pm.placeholder("x"), pm.placeholder("y"))
    assert (graph(chosen, flag=True, x=1), graph(chosen, flag=False, y=2)) == (1, 2)


def test_an_error_keeps_its_type_and_gains_a_cause(graph):
    ratio = (1 / pm.placeholder("a")).set_name("ratio")
    with pytest.raises(ZeroDivisionError) as caught:
        graph(ratio + 1, a=0)
    assert isinstance(caught.value.__cause__, pm.EvaluationError) and "'ratio'" in str(caught.value.__cause__)


def test_try_falls_back_and_always_finishes(graph):
    log = []
    safe = pm.try_(1 / pm.placeholder("a"), [(ZeroDivisionError, "none")], pm.func_op(log.append, "done"))
    assert (graph(safe, a=2), graph(safe, a=0)) == (0.5, "none")
    with pytest.raises(TypeError):
        graph(safe, a="text")
    assert log == ["done"] * 3


def test_an_assertion_guards_what_depends_on_it(graph):
    x = pm.placeholder("x")
    with pm.control_dependencies([pm.assert_(x < 10, "%d is too large", x)]):
        doubled = 2 * x
    assert graph([doubled, pm.assert_(x > 0, val=x)], x=4) == (8, 4)
    with pytest.raises(AssertionError, match="12 is too large"):
        graph(doubled, x=12)


def test_a_lazy_constant_is_computed_once(graph):
    calls = []
    constant = pm.lazy_constant(lambda: calls.append(1) or 7)
    assert not calls
    assert (graph(constant + 1), graph(constant), calls) == (8, 7, [1])
    with pytest.raises(ValueError, match="needs a function"):
        pm.lazy_constant(3)


def test_a_profiler_times_each_node_evaluated(graph):
    a, unused = pm.placeholder("a"), pm.placeholder("unused")
    total, profiler = a + 1, pm.Profiler()
    graph(total, a=1, callback=profiler)
    first = profiler.times[total]
    graph(total, {a: 1, unused: 0}, callback=profiler)
    assert list(profiler.times) == [a, total] and profiler.times[total] > first


def test_a_graph_with_functions_pickles_but_is_not_stored(graph, tmp_path):
    pm.func_op(sorted, pm.placeholder("items"), reverse=True, name="ranked")
    assert pickle.loads(pickle.dumps(graph))("ranked", items=[1, 2]) == [2, 1]
    with pytest.raises(pm.UnsupportedError, match=r"'ranked' can't be stored.*function sorted"):
        pm.pb_store(graph, tmp_path)
    assert not list(tmp_path.iterdir())
