"""Small graphs and designs that several of the tests use."""

import numpy as np

import pmlang as pm
from pmlang.backends.genesys import (
    DEFAULT_CONFIG,
    compile_graph,
    initialize_program,
    pad_operands,
)

NARROW = {"SIMD": "FXP16", "SYSTOLIC_ARRAY": {"inp_weight": "FXP4", "bias_out": "FXP16"}}


def array_of(lanes, **changes):
    return {**DEFAULT_CONFIG, "ARRAY_N": lanes, "ARRAY_M": lanes, **changes}


def convolution(image=(1, 40, 20, 20), filters=(50, 40, 3, 3), **options):
    rng = np.random.default_rng(1)
    with pm.Node(name="net") as graph:
        sums, w = pm.temp("sums"), pm.state("w", rng.normal(size=filters).astype("f"), filters)
        pm.conv(pm.input("x", image), w, sums, name="first", **({"pad": 1} | options))
        pm.relu(sums, pm.output("y"))
    return graph


def product(*shapes):
    with pm.Node(name="product") as graph:
        pm.matmul(pm.input("a", shapes[0]), pm.input("b", shapes[1]), pm.output("y"))
    return graph


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def executed(graph, feeds, config=None, **options):
    """The simulation, once its outputs have been found equal to those of `pm.quantize`'s graph."""
    simulation = compile_graph(graph, config, samples=[feeds], **options).simulate(feeds)
    quantized = pm.quantize(graph, [feeds], **options)
    read = {name: value for name, value in feeds.items() if name in quantized.nodes}
    for (name, got), expected in zip(simulation.outputs.items(), quantized(list(simulation.outputs), read)):
        np.testing.assert_array_equal(got, expected, name)
    return simulation


def on_chip(simulation):
    return simulation.cycles - simulation.host_cycles


def compiled(graph, hag, *steps):
    program = initialize_program(graph, hag)
    for step in steps:
        program.add_compilation_step(step.__name__, step, preproc=step is pad_operands)
    program.compile()
    return program
