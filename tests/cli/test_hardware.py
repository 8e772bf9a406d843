import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pmlang.backends.genesys.rtl.verilator import toolchain
from tests.backends.genesys.graphs import array_of

PRODUCT = """
import numpy as np
import pmlang as pm

with pm.Node(name="product") as graph:
    weights = pm.state("w", np.arange(60, dtype="f").reshape(3, 20))
    pm.matmul(pm.input("x", (3,)), weights, pm.output("y"))
"""


@pytest.fixture(autouse=True)
def files(cli):
    Path("product.py").write_text(PRODUCT)
    Path("small.json").write_text(json.dumps(array_of(2, PARAM_BUF_CHANNEL_BW=32)))


def test_rtl_writes_a_design_that_passes_lint_and_a_bench_for_a_model(cli):
    assert "sh out/bench/run.sh" in cli("rtl product.py --config small.json -o out")
    assert "BLOCKS = 1;" in Path("out/bench/settings.svh").read_text()
    toolchain()
    linted = subprocess.run(
        ["verilator", "--lint-only", *Path("out").glob("*.v")], capture_output=True, text=True
    )
    assert (linted.returncode, linted.stderr) == (0, "")


@pytest.mark.slow
def test_simulate_runs_on_the_hardware(cli):
    line = "simulate product.py -i x.npy --calibrate x.npy --config small.json -o"
    assert "counted by the generated hardware" in cli(f"{line} hardware.npz --rtl --waveform run.vcd")
    cli(f"{line} model.npz")
    np.testing.assert_array_equal(np.load("hardware.npz")["y"], np.load("model.npz")["y"])
    assert "m_axi_araddr" in Path("run.vcd").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate lenet --target tabla --rtl", "--rtl is for GeneSys"),
        ("simulate lenet --waveform run.vcd", "needs --rtl"),
        ("simulate lenet --rtl --input x.npy --waveform x.npy", "can't be written too"),
        ("simulate model.py --shape n=3 --rtl", "nothing in the model runs on GeneSys"),
        ("rtl -o x.npy", "x.npy"),
    ],
)
def test_a_mistake_is_named(refusal, line, message):
    assert message in refusal(line)
