"""Cycles against the lower bound on five learners, for the staged scheduler and a plain list scheduler.

python benchmarks/tabla.py [--random COUNT] [--config FILE]
"""

import argparse
import time

import numpy as np

import pmlang as pm
from pmlang.backends import tabla


def regression(template, m):
    with pm.Node(name=template.__name__) as graph:
        template(pm.input("x", shape=m), pm.state("w", shape=m), pm.input("y"), pm.parameter("mu"), m)
    return graph


def recommender(m, n, k):
    with pm.Node(name="recommender") as graph:
        lengths = {"x1": k, "x2": k, "r1": m, "y1": m, "r2": n, "y2": n}
        inputs = [pm.input(name, shape=length) for name, length in lengths.items()]
        pm.recommender_train(
            *inputs, pm.state("w1", shape=(m, k)), pm.state("w2", shape=(n, k)), pm.parameter("mu")
        )
    return graph


def backprop(inputs, hidden, outputs):
    with pm.Node(name="backprop") as graph:
        w1, w2 = pm.state("w1", shape=(hidden, inputs)), pm.state("w2", shape=(outputs, hidden))
        pm.backprop_train(
            pm.input("x", shape=inputs), pm.input("y", shape=outputs), w1, w2, pm.parameter("mu")
        )
    return graph


# Each learner's builder, about how many operations it has at some sizes, and the sizes that are shown.
REGRESSION = (lambda m: 5 * m, [(2000,), (20000,)])
LEARNERS = {
    "linear": (lambda m: regression(pm.linear_regressor_train, m), *REGRESSION),
    "logistic": (lambda m: regression(pm.logistic_regressor_train, m), *REGRESSION),
    "svm": (lambda m: regression(pm.svm_classifier_train, m), *REGRESSION),
    "recommender": (recommender, lambda m, n, k: (m + n) * (5 * k + 1), [(100, 100, 10), (400, 600, 20)]),
    "backprop": (backprop, lambda i, h, o: h * (5 * i + 7 * o + 2) + 4 * o, [(50, 32, 10), (200, 100, 10)]),
}


def measure(graph, config, scheduler):
    """The program, its schedule's cycles, and the seconds to compile it. Its values are checked."""
    start = time.process_time()
    program = tabla.compile_graph(graph, config, scheduler=scheduler)
    seconds = time.process_time() - start
    rng = np.random.default_rng(0)
    fed = [node for node in graph.nodes.values() if isinstance(node, pm.placeholder)]
    feeds = {node.name: rng.normal(size=node.dims) for node in fed}
    run = program.simulate(feeds)
    for name, value in run.outputs.items():
        np.testing.assert_allclose(value, graph(name, feeds), rtol=1e-9, atol=1e-9)
    return program, run.compute_cycles, seconds


def show_table(config):
    print(
        "| Learner | Sizes | Operations | Bound | Cycles | Ratio | Seconds | List: cycles | Ratio | Seconds |"
    )
    print("|---|---|" + "--:|" * 8)
    for name, (build, _, shown) in LEARNERS.items():
        for sizes in shown:
            cells = []
            for scheduler in ("staged", "list"):
                program, cycles, seconds = measure(build(*sizes), config, scheduler)
                cells += [f"{cycles:,}", f"{cycles / program.lower_bound:.2f}", f"{seconds:.2f}"]
            head = [name, " x ".join(map(str, sizes)), f"{program.operations:,}", f"{program.lower_bound:,}"]
            print("|", " | ".join(head + cells), "|", flush=True)


def show_random(config, count):
    """Shapes of any proportions, just past 10,000 operations, where latencies weigh most."""
    rng = np.random.default_rng(1)
    print("| Learner | Median ratio | Worst | At sizes | List: median | Worst |\n|---|--:|--:|---|--:|--:|")
    for name, (build, operations, shown) in LEARNERS.items():
        ratios = {}
        while len(ratios) < count:
            sizes = tuple(np.exp(rng.uniform(0, 8.5, len(shown[0]))).astype(int).tolist())
            if 10_000 <= operations(*sizes) <= 13_000:
                runs = [measure(build(*sizes), config, scheduler) for scheduler in ("staged", "list")]
                ratios[sizes] = [cycles / program.lower_bound for program, cycles, _ in runs]
        (median, list_median), (worst, list_worst) = (
            f([*ratios.values()], axis=0) for f in (np.median, np.max)
        )
        at = " x ".join(map(str, max(ratios, key=ratios.get)))
        print(
            f"| {name} | {median:.2f} | {worst:.2f} | {at} | {list_median:.2f} | {list_worst:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--random", type=int, metavar="COUNT", help="try this many random shapes of each learner"
    )
    parser.add_argument("--config", help="a TABLA config file")
    options = parser.parse_args()
    if options.random:
        show_random(options.config, options.random)
    else:
        show_table(options.config)
