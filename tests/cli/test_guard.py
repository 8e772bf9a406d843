import os
import py_compile
import shutil
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import pytest
import safetensors.numpy
import typer

import pmlang as pm
from pmlang.cli.guard import GuardedTyper, Read, Written
from tests.cli.conftest import SCRIPT, X


@pytest.mark.parametrize(
    "line",
    [
        "run regression.srdfg -i both.npz -i y=1 -o both.npz",
        "run model.py -i x=both.npz -o absent/../both.npz",
        "run model.py -i x=both.npz -o soft.npz",
        "run model.py -i x=soft.npz -o both.npz",
        "run model.py -i x=both.npz -o hard.npz",
        "run model.py -i x=~/both.npz -o here/both.npz",
        "run model.py -i x=both.npz -o ~/both.npz",
        "convert regression.srdfg --shape m=3 --lower -o regression.srdfg",
        "compile lenet --target genesys --config design.json --image design -o out.txt",
        "compile lenet --target genesys --calibrate x.npy --image x.npy -o out.txt",
        "compile model.py --target cpu -i x.npy -o x.npy",
        "simulate lenet --calibrate both.npz -i x.npy -o both.npz",
        "simulate lenet --config design.json --html design.json",
        "show design.json --json -o design.json",
        "bench model.py -i x.npy --trace x.npy",
        "explore lenet --vary ARRAY_N=8 --config out.pareto.svg -o out.csv",
        "explore lenet model.py --vary ARRAY_N=8 --plot model.py -o out.csv",
        "explore lenet --vary ARRAY_N=8 --config design.json -o design.json",
    ],
)
def test_an_output_may_not_be_a_file_that_an_option_names(refusal, monkeypatch, line):
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.delattr("pmlang.cli.models._open")  # no model is so much as opened
    os.symlink("both.npz", "soft.npz")
    os.symlink(".", "here")
    os.link("both.npz", "hard.npz")
    for name in ("design.json", "out.pareto.svg"):
        Path(name).write_text("{}")
    assert "is read by this command" in refusal(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compile lenet --target genesys --image prog -o prog.json", "two of this command's outputs"),
        ("compile lenet --target genesys --image prog -o absent/../prog", "two of this command's outputs"),
        ("compile lenet --target genesys --image dangling -o prog", "two of this command's outputs"),
        ("simulate model.py -i x.npy -o out.npz --html out.npz", "two of this command's outputs"),
        ("explore lenet --vary ARRAY_N=8 -o out.csv --plot out.csv", "two of this command's outputs"),
        ("compile lenet --target genesys --image prog/image -o prog", "the other's folder"),
        ("compile lenet --target genesys --image . -o prog", "the other's folder|Is a directory"),
        ("compile lenet --target genesys --image x.npy/image -o prog", "Not a directory"),
    ],
)
def test_outputs_that_cannot_all_be_written_are_refused_before_any_work(refusal, monkeypatch, line, words):
    monkeypatch.delattr("pmlang.cli.models._open")
    os.symlink("prog", "dangling")
    message = refusal(line)
    assert any(phrase in message for phrase in words.split("|"))


def test_outputs_of_an_earlier_run_are_replaced_and_a_device_takes_any(cli):
    for _ in range(2):
        cli("run model.py -i x.npy --target reference -o out.npz")
        cli("show lenet -o lenet")
    cli(f"compile lenet --target genesys -o {os.devnull}")
    assert np.load("out.npz")["file"].tolist() == [2, 4, 6] and "conv" in Path("lenet").read_text()


@pytest.mark.parametrize("name", ["taken", "untaken"])
def test_the_external_weights_of_a_model_are_inputs(refusal, name):
    def branch(name):
        weight = onnx.numpy_helper.from_array(X, name)
        node = onnx.helper.make_node("Add", ["x", name], [f"{name}.sum"])
        return onnx.helper.make_graph([node], name, [], [onnx.ValueInfoProto(name=f"{name}.sum")], [weight])

    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3]) for name in "xy")
    node = onnx.helper.make_node(
        "If", ["yes"], ["y"], then_branch=branch("taken"), else_branch=branch("untaken")
    )
    graph = onnx.helper.make_graph(
        [node], "net", [x], [y], [onnx.numpy_helper.from_array(np.array(True), "yes")]
    )
    settings = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(onnx.helper.make_model(graph), "net.onnx", **settings)
    assert f"{name} is read" in refusal(f"compile net.onnx --target genesys --image {name} -o out.txt")


@pytest.mark.parametrize("name", ["graph.mlir", "weights.safetensors"])
def test_the_files_of_a_lattice_folder_are_inputs(refusal, shared_data, name):
    shutil.copytree(shared_data / "lattice" / "geometry_v2" / "add_right", "add")
    assert "is read" in refusal(f"compile add --target cpu -i add/inputs.safetensors -o add/{name}")


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("import numpy; numpy.load('both.npz')", "both.npz"),
        ("try: open('both.npz')\nexcept: pass", "both.npz"),
        ("import pmlang; pmlang.models.lenet(weights='w.safetensors')", "w.safetensors"),
        ("from safetensors.numpy import load_file; load_file('w.safetensors')", "w.safetensors"),
        ("import helper_of_a_script", "helper_of_a_script.py"),
    ],
)
def test_what_a_script_opens_is_an_input(refusal, statement, name):
    safetensors.numpy.save_file({"x": X}, "w.safetensors")
    Path("helper_of_a_script.py").write_text("size = 3")
    py_compile.compile("helper_of_a_script.py")  # so that importing it doesn't open its source
    Path("net.py").write_text(f"{statement}\n{SCRIPT}")
    assert f"{name} is read" in refusal(f"compile net.py --target tabla --shape n=2 -o {name}")


def test_a_new_option_must_say_what_it_does_with_its_path(tmp_path):
    app = GuardedTyper()

    def forgetful(mapping: Path | None = None): ...

    with pytest.raises(TypeError, match="'mapping' of forgetful"):
        app.command()(forgetful)

    @app.command()
    def generate(
        config: Annotated[Path, typer.Option(), Read()],
        folder: Annotated[Path, typer.Option(), Written(lambda folder: folder.glob("*.v"))],
    ): ...

    (tmp_path / "top.v").touch()
    with pytest.raises(pm.FeedError, match="is read by this command"):
        app(["--config", str(tmp_path / "top.v"), "--folder", str(tmp_path)])
