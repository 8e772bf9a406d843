import networkx as nx
import numpy as np
import pytest
import scipy.fft
import scipy.optimize
import scipy.signal
import scipy.sparse.csgraph
import scipy.stats
from sklearn.cluster import KMeans
from sklearn.linear_model import SGDClassifier, SGDRegressor

import pmlang as pm
from examples import signal_classifier
from pmlang.backends import tabla

TARGETS = ["reference", "cpu", "gpu", "tabla"]


def build(template, arrays, states=(), outputs=(), *rest, symbolic=False, **attributes):
    """A graph of one template, whose operands are `arrays`, then `outputs`, then the `rest`."""
    with pm.Node(name="graph") as graph:
        extents = sorted({extent for array in arrays.values() for extent in np.shape(array)})
        sizes = {extent: pm.parameter(f"size{extent}") if symbolic else extent for extent in extents}
        operands = [
            (pm.state if name in states else pm.input)(
                name, shape=[sizes[n] for n in np.shape(array)] or None
            )
            for name, array in arrays.items()
        ]
        template(*operands, *map(pm.output, outputs), *rest, **attributes)
    return graph


@pytest.fixture(params=TARGETS)
def check(request):
    """Run a template in float32 on a target, and compare the states and outputs that are expected."""

    def check(template, arrays, expected, *rest, **settings):
        arrays = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
        outputs = [name for name in expected if name not in arrays]
        graph = build(template, arrays, expected, outputs, *rest, **settings)
        if request.param == "tabla":
            shapes = {name: array.shape for name, array in arrays.items()}
            results = tabla.compile_graph(graph, shapes=shapes).simulate(arrays).outputs
        else:
            results = pm.compile(graph, list(expected), target=request.param)(arrays)
        for name, value in expected.items():
            np.testing.assert_allclose(results[name], value, rtol=2e-4, atol=2e-4, err_msg=name)
            assert results[name].dtype == np.float32 or name == "labels"

    return check


def test_regressions_step_as_scikit_learn_does(check, rng):
    x, w = rng.normal(size=(2, 9))
    plain = {"penalty": None, "learning_rate": "constant", "eta0": 0.1, "fit_intercept": False}
    for template, model, classes in (
        (pm.linear_regressor_train, SGDRegressor(**plain), {}),
        (pm.logistic_regressor_train, SGDClassifier("log_loss", **plain), {"classes": [0, 1]}),
    ):
        model.partial_fit(w[None], [1], **classes)
        before = model.coef_.ravel().copy()
        model.partial_fit(x[None], [0], **classes)
        check(template, {"x": x, "w": before, "y": 0, "mu": 0.1}, {"w": model.coef_.ravel()}, 9)


def test_svm(check, rng):
    x = rng.normal(size=9)
    check(pm.svm_classifier_train, {"x": x, "w": x, "y": 1, "mu": 0.1}, {"w": 1.1 * x}, 9)


def test_recommender(check, rng):
    shapes = {"x1": 3, "x2": 3, "r1": 5, "y1": 5, "r2": 4, "y2": 4, "w1": (5, 3), "w2": (4, 3)}
    given = {name: rng.normal(size=shape) for name, shape in shapes.items()} | {"mu": 0.1}
    expected = {}
    for own, other in ("12", "21"):
        w, x = given["w" + own], given["x" + other]
        expected["w" + own] = w - 0.1 * np.outer(w @ x * given["r" + own] - given["y" + own], x)
    check(pm.recommender_train, given, expected, symbolic=True)


def test_backpropagation_follows_the_gradient(check, rng):
    x, y, weights = rng.normal(size=4), rng.random(2), rng.normal(size=18)

    def layers(flat):
        return {"w1": flat[:12].reshape(3, 4), "w2": flat[12:].reshape(2, 3)}

    def loss(flat):
        w1, w2 = layers(flat).values()
        return np.sum((scipy.special.expit(w2 @ scipy.special.expit(w1 @ x)) - y) ** 2) / 2

    after = layers(weights - 2 * scipy.optimize.approx_fprime(weights, loss))
    check(pm.backprop_train, {"x": x, "y": y, **layers(weights), "mu": 2}, after)


def test_kmeans(check, rng):
    points = rng.normal(size=(30, 2))
    model = KMeans(3, init=points[:3], n_init=1, max_iter=1).fit(points)
    labels = scipy.spatial.distance.cdist(points, points[:3]).argmin(axis=1)
    lonely = [[50.0, 50.0]]
    expected = {"centres": np.vstack([model.cluster_centers_, lonely]), "labels": labels}
    check(pm.kmeans_step, {"points": points, "centres": np.vstack([points[:3], lonely])}, expected)


@pytest.mark.parametrize(("shape", "symbolic"), [((16,), False), ((2, 15), False), ((24,), True)])
def test_fft(check, rng, shape, symbolic):
    real, imag = rng.normal(size=(2, *shape))
    z = np.fft.fft(real + 1j * imag)
    check(pm.fft, {"real": real, "imag": imag}, {"re": z.real, "im": z.imag}, symbolic=symbolic)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("length", [1, 2, 3, 12, 17, 1024])
def test_transforms_of_any_length_keep_double_precision(rng, length, symbolic):
    real, imag = rng.normal(size=(2, length))
    feeds = {"real": real, "imag": imag}
    re, im = build(pm.fft, feeds, (), ["re", "im"], symbolic=symbolic, inverse=True)(["re", "im"], feeds)
    np.testing.assert_allclose(re + 1j * im, np.fft.ifft(real + 1j * imag), atol=1e-13)
    graph = build(pm.dct, {"x": real}, (), ["out"], symbolic=symbolic)
    np.testing.assert_allclose(graph("out", x=real), scipy.fft.dct(real), atol=1e-11)


def test_fft_of_a_real_signal_takes_n_log_n_operations(rng):
    with pm.Node(name="graph") as graph:
        pm.fft(pm.input("x", shape=256), 0, pm.output("re"), pm.output("im"))
    x, program = rng.normal(size=256), tabla.compile_graph(graph)
    outputs = program.simulate({"x": x}).outputs
    np.testing.assert_allclose(outputs["re"] + 1j * outputs["im"], np.fft.fft(x), atol=1e-12)
    assert program.operations <= 5 * 256 * 8 + 512


def test_dct(check, rng):
    x = rng.normal(size=(2, 10))
    check(pm.dct, {"x": x}, {"out": scipy.fft.dct(x, norm="ortho")}, norm="ortho")


@pytest.mark.parametrize("samples", [3, 20])
def test_fir_filter(check, rng, samples):
    x, taps = rng.normal(size=(2, samples)), rng.normal(size=5)
    check(pm.fir_filter, {"x": x, "taps": taps}, {"out": scipy.signal.lfilter(taps, 1, x)}, symbolic=True)


PLANT = {
    "x": np.array([2.0, 0.0]),
    "a": np.array([[1, 0.5], [0, 1]]),
    "b": np.array([[0.1], [0.5]]),
    "q": np.array([[1, 0.1], [0.1, 0.5]]),
    "r": np.array([[0.4]]),
    "low": np.array([-0.8]),
    "high": 0.6,
    "rate": 0.1,
}


def control_cost(moves):
    x, total = PLANT["x"], 0
    for u in moves.reshape(-1, 1):
        x = PLANT["a"] @ x + PLANT["b"] @ u
        total += (x @ PLANT["q"] @ x + u @ PLANT["r"] @ u) / 2
    return total


def test_mpc_step(check, rng):
    plan = rng.uniform(-0.5, 0.5, 4)
    after = np.clip(plan - 0.1 * scipy.optimize.approx_fprime(plan, control_cost), -0.8, 0.6)[:, None]
    check(pm.mpc_step, PLANT | {"plan": plan[:, None]}, {"plan": after, "action": after[0]})


def test_mpc_converges_to_the_bounded_optimum():
    start = PLANT | {"plan": np.zeros((4, 1))}
    step = pm.compile(build(pm.mpc_step, start, ["plan"], ["action"]), target="reference")
    for feeds in [start] + [PLANT] * 200:
        step(feeds)
    best = scipy.optimize.minimize(control_cost, np.zeros(4), bounds=[(-0.8, 0.6)] * 4, tol=1e-12).x
    np.testing.assert_allclose(np.ravel(step.state["plan"]), best, atol=1e-3)


def network(rng, size):
    weights = rng.uniform(1, 9, (size, size)) * (rng.random((size, size)) < 0.25)
    weights[2] = 0  # a node with no way out
    return weights


def test_pagerank(check, rng):
    links, rank = network(rng, 9), rng.dirichlet(np.ones(9))
    after = rank @ nx.google_matrix(nx.DiGraph(links), alpha=0.7)
    check(pm.pagerank_step, {"links": links, "rank": rank}, {"rank": after}, damping=0.7, symbolic=True)


def test_shortest_paths(check, rng):
    weights = network(rng, 9)
    lengths, distances = np.where(weights > 0, weights, np.inf), scipy.sparse.csgraph.shortest_path(weights)
    check(pm.shortest_paths, {"lengths": lengths}, {"out": distances})
    start = np.where(np.arange(9) == 0, 0, lengths[0])
    after = np.minimum(start, (start[:, None] + lengths).min(axis=0))
    check(pm.shortest_paths_step, {"lengths": lengths, "distance": start}, {"distance": after})


@pytest.mark.parametrize("size", [1, 2, 3, 5, 6, 10])
def test_the_longest_shortest_path_is_found(size):
    lengths = np.where(np.eye(size, k=1), 1, np.inf)
    graph = build(pm.shortest_paths, {"lengths": lengths}, (), ["out"])
    assert graph("out", lengths=lengths)[0, -1] == size - 1


def test_black_scholes(check):
    spot, years = np.array([42.0, 30, 55, 42, 40, 35]), np.array([0.5, 2, 1, 0, 0, 0])
    call, put = np.maximum(spot - 40, 0), np.maximum(40 - spot, 0)
    for k in range(3):  # the discounted mean of the payoff
        price = scipy.stats.lognorm(0.2 * np.sqrt(years[k]), scale=spot[k] * np.exp(0.08 * years[k]))
        call[k] = np.exp(-0.1 * years[k]) * price.expect(lambda s: s - 40, lb=40, ub=400)
        put[k] = call[k] - spot[k] + 40 * np.exp(-0.1 * years[k])
    given = {"spot": spot, "strike": 40, "years": years, "rate": 0.1, "volatility": 0.2}
    check(pm.black_scholes, given, {"call": call, "put": put})


def test_mistakes_are_named():
    with pytest.raises(pm.ShapeError, match="the features of 'points' and of 'centres' must be equal"):
        build(
            pm.kmeans_step, {"points": np.ones((5, 2)), "centres": np.ones((2, 3))}, ["centres"], ["labels"]
        )
    with pytest.raises(pm.UnsupportedError, match="nodes in shortest_paths must be a number"):
        build(pm.shortest_paths, {"lengths": np.ones((3, 3))}, (), ["out"], symbolic=True)
    with pytest.raises(pm.GraphError, match="norm"):
        build(pm.dct, {"x": np.ones(3)}, (), ["out"], norm="forward")


def test_the_example_that_joins_three_domains():
    assert signal_classifier.main() > 0.9


@pytest.mark.parametrize(
    ("template", "error"),
    [
        (pm.linear_regressor_train, lambda h, y: h - y),
        (pm.logistic_regressor_train, lambda h, y: 1 / (1 + np.exp(-h)) - y),
        (pm.svm_classifier_train, lambda h, y: -y * (y * h > 1)),
    ],
)
def test_a_regression_step_is_a_graph_by_itself(template, error):
    m = pm.parameter("m")
    step = template(pm.input("x", shape=m), pm.state("w", shape=m), pm.input("y"), pm.parameter("mu", 0.5), m)
    x, w = np.array([1.0, 2, 3]), np.array([0.5, 1, -0.25])
    np.testing.assert_allclose(step("w", x=x, w=w, y=2.0), w - 0.5 * error(x @ w, 2.0) * x)


def test_paths_of_small_integers_do_not_wrap():
    lengths = np.int8([[0, 100, 127], [100, 0, 100], [127, 100, 0]])
    graph = build(pm.shortest_paths, {"lengths": lengths}, (), ["out"])
    np.testing.assert_array_equal(graph("out", lengths=lengths), scipy.sparse.csgraph.shortest_path(lengths))
