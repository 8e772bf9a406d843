"""A formula and a network, each taken to checked values, fast kernels, and cycles and energy on hardware."""

import timeit
from pathlib import Path

import numpy as np

import pmlang as pm
from pmlang.backends import genesys, mapper

RNG = np.random.default_rng(0)

# An accelerator of one's own, as a hardware file would give it. Sizes and bandwidths are in bits.
DESIGN = {
    "operational_array": {"sizes": [16, 16]},
    "vector_unit": {"lanes": 16},
    "memories": {
        "weights": {"size": 512, "operands": ["I2"], "bandwidth": 8, "served_dimensions": []},
        "sums": {"size": 256, "operands": ["O"], "bandwidth": 16, "served_dimensions": ["D2"]},
        "buffer": {"size": 2e6, "operands": ["I1", "I2", "O"], "bandwidth": 512},
        "dram": {"size": 8e9, "operands": ["I1", "I2", "O"], "bandwidth": 512},
    },
}


def attention():
    with pm.Node(name="attention") as graph:
        n = pm.parameter("n")
        q, k, v = (pm.input(name, shape=(n, 64)) for name in "qkv")
        i, j, c, d = pm.indices(n, n, 64, 64)
        score = pm.sum([c], q[i, c] * k[j, c]) / 8
        weight = pm.exp(score - pm.max([j], score))
        pm.output("output")[i, d] = pm.sum([j], weight * v[j, d]) / pm.sum([j], weight)
    return graph


def attention_in_numpy(q, k, v):
    score = q @ k.T / 8
    weight = np.exp(score - score.max(1, keepdims=True))
    return weight @ v / weight.sum(1, keepdims=True)


def milliseconds(call):
    return 1000 * min(timeit.repeat(call, number=1, repeat=5))


def error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def costs(run):
    return f"{run.cycles:>10,} cycles {run.energy_pj / 1e6:>6,.0f} uJ {run.area_mm2:>4.1f} mm2"


def show(graph, feeds, in_numpy):
    """Runs a graph on each target, and checks its output against `in_numpy`'s."""
    expected = in_numpy(**feeds)
    print(f"  NumPy             {milliseconds(lambda: in_numpy(**feeds)):>10.1f} ms")

    kernels = pm.compile(graph)  # a GPU if there is one, else the CPU
    off = error(kernels(feeds)["output"], expected)
    assert off < 1e-4, f"the kernels are off by {off}"
    print(f"  Compiled kernels  {milliseconds(lambda: kernels(feeds)):>10.1f} ms{'':<24}error {off:.0e}")

    run = genesys.compile_graph(graph, samples=[feeds]).simulate(feeds)
    off = error(run.outputs["output"], expected)
    assert off < 0.1, f"the 8-bit program is off by {off}"
    print(f"  GeneSys, 32 x 32  {costs(run)}  error {off:.1%} in 8 bits")

    shapes = {name: value.shape for name, value in feeds.items()}
    print(f"  Your own, 16 x 16 {costs(mapper.compile_graph(graph, DESIGN, shapes=shapes).simulate())}\n")
    return run


if __name__ == "__main__":
    print("Attention over 2,048 tokens, from its formula:")
    show(attention(), dict(zip("qkv", RNG.standard_normal((3, 2048, 64), np.float32))), attention_in_numpy)

    print("ResNet-18 with random weights, beside pmlang's evaluator in NumPy:")
    resnet, picture = pm.models.resnet18(), RNG.standard_normal((1, 3, 224, 224), np.float32)
    simulation = show(resnet, {"input": picture}, lambda input: resnet("output", input=input))

    page = Path("build/demo/resnet18.html")
    pm.report_page(simulation, page)
    print(f"The kernels ran on {pm.compile(resnet).device.name}. The accelerators were simulated.")
    print(f"ResNet-18's cycles and energy on GeneSys are charted by layer in {page}.")
