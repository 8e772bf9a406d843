import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import pmlang as pm
from pmlang.backends.genesys import DEFAULT_CONFIG
from pmlang.cli import main
from tests.cli.conftest import SCRIPT, W, X
from tests.learners import regression_step


@pytest.mark.parametrize("target", ["auto", "gpu", "gpu:0", "cpu", "reference"])
def test_run_writes_the_results(cli, target):
    cli(f"run regression.srdfg --input both.npz --input y=2 --target {target} -o out.safetensors")
    np.testing.assert_allclose(safetensors.numpy.load_file("out.safetensors")["w"], regression_step(X, 2, W))


@pytest.mark.parametrize(
    "given", ["x.npy", "x=x.npy", "x=both.npz", "unnamed.npz", "X.NPY", "a=b.npy", "x.safetensors"]
)
def test_an_input_may_be_saved_in_any_usual_way(cli, given):
    np.savez("unnamed.npz", X)
    with open("X.NPY", "wb") as stream:
        np.save(stream, X.astype(">f8"))
    np.save("a=b.npy", X.astype(int))
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    cli(f"run model.py --input {given} -o out.npz")
    assert np.load("out.npz")["file"].tolist() == [2, 4, 6]


def test_run_gives_the_nodes_that_are_fetched(cli):
    cli("run regression.srdfg --input both.npz --input y=2 --fetch guess --fetch w -o out.npz")
    assert list(np.load("out.npz")) == ["guess", "w"]
    np.testing.assert_allclose(np.load("out.npz")["guess"], X @ W)


def test_an_array_may_be_typed_as_it_is_printed(cli, capsys):
    with pytest.raises(SystemExit):
        main(["run", "model.py", "-i", "x=[ 1.  -2.5  3. ]", "-o", "out.npz"])
    assert np.load("out.npz")["file"].tolist() == [2, -5, 6]


def test_several_sizes_fit_in_one_option(cli):
    assert "float32[3]" in cli("show model.py --level program --shape n=3,x=3")


def test_an_accelerator_takes_a_size_that_is_fed(cli):
    Path("count.py").write_text(
        "import pmlang as pm\n"
        "with pm.Node(name='count') as graph:\n"
        "    (i,) = pm.indices(pm.parameter('n'))\n"
        "    pm.output('y')[i] = pm.input('x') * (i + 1)\n"
    )
    cli("simulate count.py --target tabla -i n=3 -i x=2 -o out.npz")
    assert np.load("out.npz")["y"].tolist() == [2, 4, 6]


def test_a_graph_that_genesys_leaves_to_the_host_is_not_passed_off_as_free(cli):
    Path("bins.py").write_text(
        "import pmlang as pm\n"
        "with pm.Node(name='bins') as graph:\n"
        "    (i,), ids = pm.indices(9), pm.input('ids', shape=9, dtype='int32')\n"
        "    pm.scatter_add(pm.output('counts', shape=4), [ids[i]], 1.0)\n"
    )
    for line in ("simulate bins.py", "compile bins.py --target genesys -o out.txt"):
        assert "it is all left to the host" in cli(line)


def test_the_version_is_printed(cli):
    assert cli("--version") == f"pmlang {version('pmlang')}\n"


def test_convert_exports_mlir(cli):
    cli("convert model.py --input x.npy -o double.mlir")
    assert Path("double.mlir").read_text().startswith("func.func @main(%0: tensor<3xf32>")


def test_convert_lowers_and_the_file_runs(cli):
    cli("convert model.py:make --shape n=3 --lower -o lowered.srdfg")
    assert "file0/file(2,)0" in pm.pb_load("lowered.srdfg").nodes
    assert "[2. 4. 6.]" in cli("run lowered.srdfg --input x.npy")


def test_show_prints_each_level(cli):
    assert "terms = x[i] * w[i]" in cli("show regression.srdfg")
    assert "guess[] = sum([i < 3], terms[i])" in cli("show regression.srdfg --level program --shape m=3")
    assert "acc0 add= t" in cli("show regression.srdfg --level loops --shape m=3")
    assert "guess/guess(3,) = terms/terms(0,) + " in cli("show regression.srdfg --level scalar --shape x=3")
    counts = json.loads(cli("show lenet --json"))
    assert f"{sum(each.get('ops:MAC', 0) for each in counts.values()):,}" in cli("show lenet --level ops")


def test_compile_and_simulate_for_genesys(cli, rng):
    np.save("image.npy", rng.normal(size=(1, 1, 32, 32)).astype(np.float32))
    cli("compile lenet --target genesys -o lenet.json")
    cli("compile lenet --target genesys --emit decimal --calibrate image.npy --image memory.bin -o lenet.txt")
    words = np.loadtxt("lenet.txt", np.uint32)
    assert words[:20].tobytes() in Path("memory.bin").read_bytes() and json.loads(
        Path("memory.bin.json").read_text()
    )
    report = json.loads(cli("simulate lenet --json"))
    assert report["cycles"] == report["host_cycles"] + sum(layer["cycles"] for layer in report["layers"])
    assert len(report["layers"]) == len(json.loads(Path("lenet.json").read_text())["program"])
    assert f"{report['cycles']:,}" in cli(
        "simulate lenet --calibrate image.npy --input image.npy -o int8.npz"
    )
    cli("run lenet --input image.npy -o float.npz")
    assert np.corrcoef(*(np.load(name)["output"].ravel() for name in ("int8.npz", "float.npz")))[0, 1] > 0.98


def test_compile_and_simulate_for_tabla(cli):
    cli("compile regression.srdfg --target tabla --shape m=3 -o program.json")
    assert json.loads(Path("program.json").read_text())
    assert "lower bound" in cli(
        "simulate regression.srdfg --target tabla --input both.npz --input y=2 -o out.npz"
    )
    np.testing.assert_allclose(np.load("out.npz")["w"], regression_step(X, 2, W))


def test_gpus_are_listed_and_a_wrong_choice_names_them(cli, refusal):
    assert "gpu:0 is" in refusal("run model.py --input x=[1] --target gpu:99")
    assert cli("gpus").startswith("gpu:0  ")


@pytest.mark.parametrize(("target", "word"), [("gpu", "@compute"), ("gpu:0", "// "), ("cpu", "define")])
def test_compile_writes_kernel_source(cli, target, word):
    cli(f"compile model.py --target {target} --shape n=8 -o kernels.txt")
    assert word in Path("kernels.txt").read_text()


def test_bench_writes_a_trace(cli):
    assert "Warm call" in cli("bench regression.srdfg --shape m=64 --input mu=0 --trace trace.json")
    assert any(each["ph"] == "X" for each in json.loads(Path("trace.json").read_text())["traceEvents"])


def test_show_draws_and_simulate_writes_a_page(cli):
    cli("show model.py --level scalar --input x.npy -o graph.svg")
    assert "x(2)" in Path("graph.svg").read_text()
    assert "Too large" in cli("show model.py --level scalar --shape n=1000 -o graph.dot")
    report = json.loads(cli("simulate lenet --json --html page.html"))
    assert f"{report['cycles']:,}" in Path("page.html").read_text()


def test_explore_writes_the_rows_and_their_plot_and_resumes(cli):
    Path("base.json").write_text('{"PES_PER_PU": 2}')
    line = "explore regression.srdfg --shape m=40 --config base.json --jobs 1 -o rows.csv"
    assert "3 of 3 rows" in cli(f"{line} --vary NUM_PUS:UNIT_BUS_LATENCY=1,2:0,4")
    assert Path("rows.csv").read_text().splitlines()[2].startswith("regression.srdfg,2,0,")
    assert Path("rows.pareto.svg").read_text().count("<circle") == 3
    assert "1 already in the file" in cli(f"{line} --vary num_pus=[1,2]")


def test_small_arrays_may_be_written_out(cli):
    assert "[2 4 6]" in cli("run model.py --input x=[1,2,3] --target reference")
    assert "nan" in cli("run regression.srdfg --input both.npz --input y=nan --target reference")


def test_what_a_script_prints_stays_out_of_the_json(cli):
    Path("loud.py").write_text(f"import argparse\nargparse.ArgumentParser().parse_args()\nprint(1)\n{SCRIPT}")
    assert json.loads(cli("show loud.py --shape n=2 --json"))


def test_a_warning_is_one_line(cli, capsys):
    Path("wary.py").write_text(f"import warnings\nwarnings.warn('mind the gap')\n{SCRIPT}")
    with pytest.raises(SystemExit):
        main(["show", "wary.py"])
    assert capsys.readouterr().err == "pmlang: warning: mind the gap\n"


def test_a_lattice_folder_takes_its_sizes_from_inputs(cli, shared_data):
    shutil.copytree(shared_data / "lattice" / "geometry_v2" / "add_right", "add")
    with pytest.raises(SystemExit, match="--input"):
        main(["bench", "add"])
    given = "--input add/inputs.safetensors"
    assert "output.features" in cli(f"show add/graph.mlir --level program {given}")
    assert "kernels" in cli(f"compile add --target cpu {given} -o kernels.ll")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run resnet19", "one of lenet"),
        ("run model.py:absent", "nothing named 'absent'"),
        ("run model.py:broken", "ZeroDivisionError: division by zero\n  at model.py, line 15"),
        (
            "run model.py:too_far --input x.npy",
            "x[i + 1] reaches position 3 on axis 0, which has size 3\n  at model.py",
        ),
        ("run regression.srdfg --input both.npz", "'y' needs a value"),
        ("run regression.srdfg --input x.npy", "which input it is for (x, y)"),
        ("run model.py --input absent.npy", "absent.npy: No such file"),
        ("run model.py --input model.py", "not a .npy"),
        ("run model.py --input cut.npz", "cut.npz can't be read"),
        ("run model.py --input objects.npy", "plain arrays"),
        ("run model.py --input z=x.npy", "no node named 'z'"),
        ("run model.py --input x.npy --shape n=4", "'n' is 4"),
        ("run model.py --input x.npy -o out.csv", "out.csv is neither"),
        ("run cut.srdfg", "cut short"),
        ("convert model.py --shape size=3 -o out.srdfg", "named 'size'"),
        ("convert model.py -o out.mlir", "'n' needs a value"),
        ("convert model.py --shape n=3 --lower -o out.mlir", "--lower is for .srdfg"),
        ("convert model.py --shape n -o out.srdfg", "NAME=N"),
        ("convert model.py --lower -o out.srdfg", "'n' needs a value"),
        ("simulate model.py --target tabla", "--shape NAME=N"),
        ("compile lenet --target genesys --config bad.json -o out.json", "ARRAY_M"),
        ("compile lenet --target genesys --emit verilog -o out.json", "verilog"),
        ("simulate lenet -o out.npz", "only timing"),
        ("simulate model.py --input x.npy --html out.html", "--calibrate"),
        ("simulate model.py:make --html model.py", "can't be written too"),
        ("compile lenet --target genesys --config bad.json -o ./bad.json", "can't be written too"),
        ("show model.py --level program", "--shape NAME=N"),
        ("show model.py -o out.jpg", ".svg or .png"),
        ("show model.py --shape n=2x3", "takes one number"),
        ("run weights.pt", "ONNX"),
        ("simulate model.safetensors", "holds weights"),
        ("run model.py --input x=1,5", "one number or several"),
        ("run model.py --input x=[1,[2]]", "isn't an array of numbers"),
        ("run model.py --input x=", "needs a file or a number"),
        ("explore lenet --vary IBUF_DEPTH=1,024 -o out.csv", "takes numbers"),
        ("explore lenet --vary IBUF_DEPTH=8 --vary IBUF_DEPTH=16 -o out.csv", "varied twice"),
        ("explore lenet --vary IBUF_DEPHT=8 -o out.csv", "did you mean 'IBUF_DEPTH'"),
        ("explore lenet --vary ARRAY_N=8 -o out.xlsx", ".csv"),
        ("explore lenet --vary ARRAY_N=8 --plot out.png -o out.csv", ".svg"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_file(cli, line, words):
    Path("cut.srdfg").write_bytes(Path("regression.srdfg").read_bytes()[:200])
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:200])
    np.save("objects.npy", np.array([{}]))
    Path("bad.json").write_text(json.dumps(DEFAULT_CONFIG | {"ARRAY_M": 8}))
    with pytest.raises(SystemExit) as ended:
        main(line.split())
    assert words in ended.value.code and not list(Path().glob("out.*"))


def test_the_installed_command_reports_on_standard_error():
    ended = subprocess.run([sys.executable, "-m", "pmlang", "show", "absent"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (1, "", 1)


def test_a_closed_pipe_is_no_error_to_report():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as stream:
        command = [sys.executable, "-m", "pmlang", "show", "lenet"]
        assert subprocess.run(command, stdout=stream, stderr=subprocess.PIPE).stderr == b""
