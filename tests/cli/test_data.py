import json
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

import pmlang as pm
from pmlang.safetensors_file import read_safetensors
from tests.cli.conftest import X

# An input decides a branch, and a size decides a rank.
DETECTOR = """
<ir_version: 8, opset_import: ["" : 18]>
detector (float[n, 3] x, int64 sr) => (float[3] y) {
    usual = Constant<value = int64 {16000}>()
    is_usual = Equal(sr, usual)
    y = If(is_usual) <
        then_branch = wide () => (float[3] a) { a = Squeeze(x) },
        else_branch = narrow () => (float[1, 3] b) {
            w = Constant<value = float[3, 3] {0, 0, 1, 0, 1, 0, 1, 0, 0}>()
            b = MatMul(x, w)
        }>
}
"""


@pytest.fixture
def detector(cli):
    onnx.save(onnx.parser.parse_model(DETECTOR), "net.onnx")
    np.save("row.npy", X[None])
    np.savez("sample.npz", x=X[None], sr=8000)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["run net.onnx -i sr=16000 -i x=row.npy"], [1, 2, 3]),
        (["run net.onnx -i sample.npz"], [[3, 2, 1]]),
        (["simulate net.onnx -i sample.npz --calibrate sample.npz"], [[3, 2, 1]]),
        (["simulate net.onnx -i sample.npz --target tabla"], [[3, 2, 1]]),
        (["convert net.onnx -i sr=8000 -o net.srdfg", "run net.srdfg -i row.npy"], [[3, 2, 1]]),
    ],
)
def test_an_input_that_decides_a_branch_is_built_in(cli, detector, lines, expected):
    for line in lines[:-1]:
        cli(line)
    cli(f"{lines[-1]} -o out.npz")
    assert np.load("out.npz")["y"].round(1).tolist() == expected


def test_such_a_model_is_timed_without_data(cli, detector):
    cycles = json.loads(cli("simulate net.onnx -i sr=8000 --shape n=1 --json"))["cycles"]
    assert f"{cycles:,}" in cli("explore net.onnx -i sr=8000 --shape n=1 --vary ARRAY_N=32 -o out.csv")


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("run net.onnx -i x=row.npy", "--input sr=VALUE"),
        ("convert net.onnx -o out.srdfg", "--input sr=VALUE"),
        ("show net.onnx -i sr=16000", "--shape n=N"),
        ("simulate net.onnx -i sr=8000", "--shape n=N"),
        ("simulate stored.srdfg", "--shape n=N"),
        ("simulate net.onnx -i sample.npz", "--calibrate FILE"),
        ("simulate regression.srdfg --target tabla -i both.npz", "--input"),
        ("run model.py -i x.npy --fetch cpu", "--target cpu"),
        ("run model.py -i x.npy --dtype int8", "--dtype is"),
        ("convert model.py --shape n=1000000000 --lower -o out.srdfg", "smaller sizes"),
    ],
)
def test_advice_names_options_and_not_python(refusal, detector, line, option):
    pm.pb_store(pm.from_onnx("net.onnx", constants={"sr": 8000}), "stored.srdfg")
    message = refusal(line).split("\n  at ")[0]
    assert option in message and not re.search(r"constants=|shapes=|samples=|the feeds|Lower\(", message)


def test_advice_to_a_script_names_python(refusal, detector):
    Path("net.py").write_text("import pmlang as pm\ngraph = pm.from_onnx('net.onnx')")
    assert "constants={'sr'" in refusal("show net.py")


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_read_as_pytorch_reads_them(cli, name):
    dtype = getattr(torch, name)
    every_byte = torch.arange(256, dtype=torch.uint8).view(dtype)
    safetensors.torch.save_file({"x": every_byte}, "x.safetensors")
    read = read_safetensors("x.safetensors")["x"]
    assert read.dtype == ("bfloat16" if name == "bfloat16" else "float32")
    np.testing.assert_array_equal(read.astype(np.float32), every_byte.float())
    safetensors.torch.save_file({"x": torch.from_numpy(X).to(dtype)}, "x.safetensors")
    assert "[2 4 6]" in cli("run model.py -i x.safetensors --target reference").replace(".", "")


@pytest.mark.parametrize(
    ("contents", "words"),
    [(b"", "header"), (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"), (bytes(99), "header")],
)
def test_a_damaged_weights_file_is_named(tmp_path, contents, words):
    (tmp_path / "w.safetensors").write_bytes(contents)
    with pytest.raises(pm.FileFormatError, match=f"(?i)w.safetensors can't be read.*{words}"):
        pm.models.lenet(weights=tmp_path / "w.safetensors")


@pytest.mark.parametrize("dtype", ["U3", "S3", "M8[s]", "m8[s]", "V2", "f4,i4"])
def test_an_array_of_anything_but_numbers_is_refused(refusal, dtype):
    np.save("odd.npy", np.zeros(3, dtype))
    assert "not plain numbers" in refusal("run model.py -i odd.npy")


def test_a_zip_of_other_files_is_refused(refusal):
    with zipfile.ZipFile("notes.npz", "w") as archive:
        archive.writestr("x", "1 2 3")
    assert "isn't an array" in refusal("run model.py -i notes.npz")


def test_a_file_without_arrays_is_refused(refusal):
    np.savez("none.npz")
    assert "holds no arrays" in refusal("simulate lenet -i none.npz")


@pytest.mark.parametrize("name", [b"Equal", b"is_usual", b"MatMul"])
def test_a_model_whose_names_are_not_text_is_refused(refusal, detector, name):
    Path("net.onnx").write_bytes(Path("net.onnx").read_bytes().replace(name, b"\xff" + name[1:]))
    assert "net.onnx' is damaged" in refusal("run net.onnx -i sample.npz")


def test_a_result_that_safetensors_cannot_hold_is_refused(refusal):
    np.save("z.npy", X.astype(complex))
    assert "an .npz file can" in refusal("run model.py -i z.npy --target reference -o out.safetensors")


@pytest.mark.parametrize(("text", "expected"), [("true", 2), ("False", 3), ("FALSE", 3)])
def test_a_flag_is_given_in_words(cli, text, expected):
    with pm.Node(name="flag") as graph:
        pm.output("y").write(pm.where(pm.input("f"), 2, 3))
    cli(f"run {pm.pb_store(graph, '.').name} -i f={text} --target reference -o y.npz")
    assert np.load("y.npz")["y"] == expected
