"""Whole float programs: executed words against the reference evaluator's run of the integer graph."""

import numpy as np
import pytest
from hypothesis import given, settings

import pmlang as pm
from benchmarks.genesys_models import TRAINED, decode_step
from pmlang import models
from pmlang.backends.genesys import DEFAULT_CONFIG, compile_graph
from tests.backends.genesys.graphs import cosine, executed, on_chip
from tests.random_programs import random_programs


def noise(graph, rng):
    return {"input": rng.normal(size=graph.nodes["input"].shape).astype(np.float32)}


@pytest.mark.parametrize(
    ("name", "sizes", "on_host"),
    [
        ("resnet18", {"size": 37, "batch": 2, "classes": 10, "fold_batch_norm": False}, set()),
        ("mobilenet_v2", {"size": 32, "classes": 10}, set()),
        ("lenet", {"batch": 3}, set()),
        ("transformer", {"tokens": 19, "width": 72}, set()),
        pytest.param("resnet18", {}, set(), marks=pytest.mark.slow),
        pytest.param("resnet50", {}, set(), marks=pytest.mark.slow),
    ],
)
def test_networks(name, sizes, on_host, rng):
    graph = models.BUILT_IN[name](**sizes)
    feeds = noise(graph, rng)
    simulation = executed(graph, feeds)
    assert {step.operation for step in simulation.host_steps} == on_host
    assert cosine(simulation.outputs["output"], graph("output", feeds)) > 0.99


@pytest.mark.parametrize("name", ["lenet", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_a_quantized_graph_compiles_without_samples(name, rng, tmp_path):
    graph = models.BUILT_IN[name]()
    feeds = noise(graph, rng)
    stored = compile_graph(pm.pb_load(pm.pb_store(pm.quantize(graph, [feeds]), tmp_path))).simulate(feeds)
    direct = compile_graph(graph, samples=[feeds]).simulate(feeds)
    np.testing.assert_array_equal(stored.outputs["output"], direct.outputs["output"])
    assert stored.cycles == direct.cycles and not stored.host_steps


def test_a_concatenation_takes_no_selection(rng):
    with pm.Node(name="joined") as graph:
        x, hidden, (i, c) = pm.input("input", (9, 24)), pm.temp("hidden"), pm.indices(9, 48)
        pm.matmul(x, pm.state("w", rng.normal(size=(24, 24)).astype("f")), hidden)
        pm.output("y", (9, 48))[i, c] = pm.where(c < 24, x[i, c], hidden[i, c - 24])
    feeds = noise(graph, rng)
    simulation = executed(graph, feeds)
    assert cosine(simulation.outputs["y"], graph("y", feeds)) > 0.999 and not simulation.host_steps
    assert "COND_MOVE" not in compile_graph(graph).emit("string_final")


def test_dead_results_give_up_their_memory():
    entries = compile_graph(models.resnet18(size=64, classes=10)).address_map()
    results = [entry["address"] for entry in entries if entry["kind"] == "activations"]
    assert len(set(results)) < len(results) - 3


@settings(max_examples=30)
@given(random_programs(max_extent=9))
def test_random_programs(case):
    feeds = {name: value for name, value in case.feeds.items() if name in case.graph.nodes}
    case.graph.kwargs["outputs"] = list(case.expected)
    config = {**DEFAULT_CONFIG, "ARRAY_N": 4, "ARRAY_M": 4, "VMEM_DEPTH": 40}
    outputs = compile_graph(case.graph, config, samples=[feeds]).simulate(feeds).outputs
    for name, expected in case.expected.items():
        np.testing.assert_allclose(outputs[name], expected, atol=0.1 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize(
    ("name", "sizes", "cycles", "traffic"),
    [
        ("resnet18", {}, 2.0e6, 22e6),
        ("resnet50", {}, 4.75e6, 60e6),
        ("mobilenet_v2", {}, 1.4e6, 23e6),
        ("transformer", {"tokens": 128, "width": 768, "heads": 12, "layers": 1}, 1.3e6, 22e6),
    ],
)
def test_cycles_and_traffic_do_not_creep_up(name, sizes, cycles, traffic):
    simulation = compile_graph(models.BUILT_IN[name](**sizes)).simulate()
    assert simulation.lower_bound < on_chip(simulation) < cycles and simulation.dram_bytes < traffic
    assert not simulation.host_steps


def test_a_decode_step_takes_little_more_than_reading_its_weights_and_cache():
    one, two = (compile_graph(decode_step(layers=layers)).simulate() for layers in (1, 2))
    cycles = on_chip(one) + 29 * (on_chip(two) - on_chip(one))
    weights, cache = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536) + 576 * 49152, 30 * 2 * 192 * 2048
    assert 1 < cycles / ((weights + cache) / 64) <= 1.25 and not two.host_steps


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert", "minilm"])
def test_a_trained_transformer_keeps_its_results_without_the_host(name):
    pytest.importorskip("transformers")
    graph, samples, tests = TRAINED[name]()
    run = compile_graph(graph, samples=samples).simulate(tests[0])
    assert cosine(run.outputs["output"], graph("output", tests[0])) > 0.99
    assert all(step.start < run.layers[0].start for step in run.host_steps)


@pytest.mark.slow
def test_trained_resnet18_keeps_its_logits():
    hub, datasets = pytest.importorskip("huggingface_hub"), pytest.importorskip("sklearn.datasets")
    graph = models.resnet18(weights=hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    mean, spread = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    photos = [
        ((each / 255 - mean) / spread).transpose(2, 0, 1) for each in datasets.load_sample_images().images
    ]

    def crops(top, lefts):
        return [
            {"input": each[None, :, top : top + 224, at : at + 224].astype("f")}
            for each in photos
            for at in lefts
        ]

    program = compile_graph(graph, samples=crops(0, (0, 200, 400)))
    pairs = [
        (program.simulate(each).outputs["output"], graph("output", each)) for each in crops(150, (100, 300))
    ]
    plain = min(cosine(got, real) for got, real in pairs)
    centred = min(cosine(got - got.mean(), real - real.mean()) for got, real in pairs)
    same = sum(got.argmax() == real.argmax() for got, real in pairs)
    print(f"least cosine {plain:.4f}, or {centred:.4f} without the mean; same class: {same} of {len(pairs)}")
    assert min(plain, centred) >= 0.98
