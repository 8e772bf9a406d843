"""bfloat16, which NumPy doesn't count among its floats, in every form of a program and in every file."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from ml_dtypes import bfloat16
from typer.testing import CliRunner

import pmlang as pm
from pmlang.cli.app import app
from pmlang.safetensors_file import read_safetensors
from tests.templates import normal
from tests.test_extreme_values import FORMS, TARGETS, gradient_of, run


def of_torch(tensor):
    return tensor.detach().float().numpy().astype(bfloat16)


def same(ours, expected):
    assert ours.dtype == expected.dtype
    np.testing.assert_array_equal(ours.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("form", FORMS)
def test_each_operation_is_rounded_as_pytorch_rounds_it(form):
    with pm.Node(name="chain") as graph:
        x, w = pm.input("x", shape=(67,)), pm.input("w", shape=(67,))
        (i,) = pm.indices(67)
        pm.output("y")[i] = pm.maximum(x[i] * w[i] + 1.5, -x[i]) / w[i] - bfloat16(3)
    x, w = torch.tensor(normal(2, 67)).bfloat16()
    same(run(form, graph, "y", x=x, w=w), of_torch(torch.maximum(x * w + 1.5, -x) / w - 3))


@pytest.mark.parametrize("form", FORMS)
def test_sums_and_scatters_add_in_float32(form):
    with pm.Node(name="counts") as graph:
        x, ids = pm.input("x", shape=(1000,)), pm.input("ids", shape=(1000,))
        (i,) = pm.indices(1000)
        y = pm.output("y", shape=(3,))
        y[0], y[1] = pm.sum([i], x[i]), x @ x
        y[ids[i]] += x[i]
    y = run(form, graph, "y", x=np.ones(1000, bfloat16), ids=np.full(1000, 2))
    assert y.tolist() == [1000] * 3  # adding in bfloat16 would stop at 256


@pytest.mark.parametrize("target", TARGETS)
def test_every_tie_rounds_to_even_and_no_nan_becomes_a_number(target):
    upper = np.arange(0x80, 0x8000, dtype=np.uint32) << 16  # a GPU may flush those below
    x = (upper[:, None] + np.uint32([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).reshape(-1)
    with pm.Node(name="rounding") as graph:
        pm.output("y").write(pm.cast("bfloat16", pm.input("x", shape=x.shape)))
    same(run(target, graph, "y", x=x), of_torch(torch.tensor(x).bfloat16()))


@pytest.mark.parametrize("other", ["int8", "int32", "float16", "float32"])
def test_promotion_loses_no_value(other):
    with pm.Node(name="mixed") as graph:
        pm.output("y").write(pm.input("x", shape=(1,)) + pm.input("z", shape=(1,)))
    x, z = np.ones(1, bfloat16), np.ones(1, other)
    same(graph("y", x=x, z=z), x + z)


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_and_its_gradient_under_a_compiled_type(target):
    w = torch.tensor(normal(96, 40)).bfloat16()
    x = torch.tensor(normal(33, 96)).bfloat16().requires_grad_()
    with pm.Node(name="layer") as graph:
        pm.softmax(pm.input("x", shape=(33, 96)) @ pm.state("w", w.float()) / 8, pm.output("p"), axis=-1)
        pm.output("y", shape=(33, 40)).write(pm.square(graph["p"]))
    expected = torch.softmax(x.float() @ w.float() / 8, -1).square()
    expected.sum().backward()
    for function, wanted in [(graph, expected), (gradient_of(graph), x.grad)]:
        name = "y" if function is graph else None
        *_, ours = pm.compile(function, name and [name], target, dtype="bfloat16")(x=x).values()
        assert ours.dtype == bfloat16
        np.testing.assert_allclose(ours.astype(float), wanted.detach().float(), 0.05, 2e-3)


def test_files_keep_the_type_and_the_bits(tmp_path):
    w = normal(5).astype(bfloat16)
    with pm.Node(name="scaled") as graph:
        pm.output("y").write(pm.input("x", (5,), dtype="bfloat16") * pm.state("w", w) * bfloat16(3))
    for stored in (graph, pm.Lower({})(graph)):
        same(pm.pb_load(pm.pb_store(stored, tmp_path))("y", x=np.ones(5)), w * 3)


def test_training_resumes_from_a_checkpoint(tmp_path):
    with pm.Node(name="fit") as graph:
        pm.sgd(pm.state("w", np.ones(2, bfloat16)), pm.input("g", 2), lr=0.5)
        pm.output("loss").write(graph["w"][0])
    first, second = pm.Trainer(graph, "cpu"), pm.Trainer(graph, "cpu")
    first.step({"g": np.array([1, 3], bfloat16)})
    first.save(tmp_path / "checkpoint")
    second.load(tmp_path / "checkpoint")
    same(second.executable.state["w"], np.array([0.5, -0.5], bfloat16))


def test_an_onnx_model_on_the_command_line(tmp_path, monkeypatch):
    x, w = torch.tensor(normal(2, 4, 4)).bfloat16()
    values = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.BFLOAT16, (4, 4)) for name in "xy"]
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    weights = [onnx.numpy_helper.from_array(of_torch(w), "w")]
    monkeypatch.chdir(tmp_path)
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph([node], "g", values[:1], values[1:], weights)), "m.onnx"
    )
    safetensors.numpy.save_file({"x": of_torch(x)}, "x.safetensors")
    for results in ("y.safetensors", "y.npz"):
        arguments = f"run m.onnx -i x.safetensors --target cpu -o {results}"
        assert CliRunner().invoke(app, arguments).exit_code == 0
    same(read_safetensors("y.safetensors")["y"], of_torch(x @ w))
    same(np.load("y.npz")["y"], (x @ w).float().numpy())


def test_its_library_is_imported_only_when_a_program_or_a_file_names_it(tmp_path):
    def output_of(script):
        command = [sys.executable, "-c", f"import sys, numpy as np, pmlang as pm\n{script}"]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    written = """
with pm.Node(name="g") as graph:
    pm.output("y").write(pm.input("x", shape=1) + 1)
print(pm.compile(graph, target="cpu")(x=np.ones(1))["y"], "ml_dtypes" in sys.modules)
print(pm.compile(graph, target="cpu", dtype="bfloat16")(x=np.ones(1))["y"].dtype)
with graph:
    pm.output("z").write(pm.cast("bfloat16", graph["y"]))
pm.pb_store(graph, ".", "graph.srdfg")
pm.pb_store(pm.Lower({})(pm.NormalizeGraph({})(graph)), ".", "lowered.srdfg")
"""
    assert output_of(written) == "[2.] False\nbfloat16"
    for name in ("graph", "lowered"):
        assert output_of(f"print(pm.pb_load('{name}.srdfg')('z', x=np.ones(1)).dtype)") == "bfloat16"
