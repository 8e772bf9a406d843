"""The Verilog, and the test bench that runs without pmlang."""

import shutil
import subprocess

import pytest

import pmlang as pm
from pmlang.backends.genesys import compile_graph, save_rtl
from pmlang.backends.genesys.rtl import verilator
from tests.backends.genesys.graphs import array_of, product
from tests.backends.genesys.rtl.test_agreement import calibrated


def tool(*command, folder):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"PARAM_BUF_CHANNEL_BW": 96}, "PARAM_BUF_CHANNEL_BW is 96, but .* AXI4 port"),
        ({"DRAM_BW": 1024}, "DRAM_BW is 1024, but .* one AXI4 port"),
        ({"ARRAY_N": 256, "ARRAY_M": 256}, "ARRAY_M is 256"),
        ({"VMEM_DEPTH": 70_000}, "VMEM_DEPTH is 70000"),
        ({"DRAM_LATENCY": 10**6}, "DRAM_LATENCY is 1000000"),
    ],
)
def test_a_design_that_cannot_be_built_is_refused(changes, message, tmp_path):
    with pytest.raises(pm.ConfigError, match=message):
        save_rtl(tmp_path, array_of(4) | changes)
    assert not list(tmp_path.iterdir())


def test_without_verilator_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(pm.DeviceError, match="apt install verilator"):
        compile_graph(product((2, 2), (2, 2)), array_of(2)).simulate(rtl=True)


@pytest.mark.slow
def test_the_verilog_is_the_same_each_time_and_has_no_latch_or_loop(tmp_path):
    first, second = (save_rtl(tmp_path / name, array_of(3, PARAM_BUF_CHANNEL_BW=32)) for name in "ab")
    assert [path.read_text() for path in first] == [path.read_text() for path in second]
    if shutil.which("yosys") is None:
        pytest.skip("needs Yosys")
    script = (
        "hierarchy -top genesys_top; proc; flatten; opt_clean; check -assert; select -assert-none t:$*latch*"
    )
    checked = tool("yosys", "-q", "-p", script, *first, folder=tmp_path)
    assert checked.returncode == 0, checked.stderr


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("iverilog") is None, reason="needs Icarus Verilog")
def test_the_bench_passes_where_unwritten_bits_are_unknown(tmp_path, rng):
    with pm.Node(name="scores") as graph:
        weights = pm.state("w", rng.normal(size=(5, 3)).astype("f"))
        pm.softmax(pm.input("x", (3, 5)) @ weights, pm.output("y"))
    program, feeds = calibrated(graph, array_of(2, PARAM_BUF_CHANNEL_BW=32, DRAM_LATENCY=5), rng)
    files = [path for path in program.save_rtl(tmp_path, feeds) if path.suffix in (".v", ".sv")]
    assert tool("iverilog", "-g2012", "-s", "bench", *files, folder=tmp_path / "bench").returncode == 0
    assert tool("vvp", "a.out", "+stall=50", folder=tmp_path / "bench").stdout.startswith("PASS")


@pytest.mark.slow
def test_the_bench_passes_and_notices_a_wrong_weight(tmp_path, rng):
    verilator.toolchain()
    graph = pm.models.transformer(tokens=5, width=8, heads=2, layers=1)
    program, feeds = calibrated(graph, array_of(4, PARAM_BUF_CHANNEL_BW=64, DRAM_LATENCY=20), rng)
    program.save_rtl(tmp_path, feeds)
    cycles, bench = sum(layer.cycles for layer in program.simulate().layers), tmp_path / "bench"

    verdict = tool("sh", "bench/run.sh", folder=tmp_path).stdout.split()
    assert verdict[0] == "PASS:" and int(verdict[4]) == pytest.approx(cycles, rel=0.03)
    assert tool("obj_dir/Vbench", "+stall=128", folder=bench).stdout.startswith("PASS")

    lines = (bench / "image.hex").read_text().splitlines()
    weights = next(
        entry for entry in program.address_map() if entry["kind"] == "weights" and entry["bits"] == 8
    )
    lines[weights["address"] // 8] = "7f" * 8
    (bench / "image.hex").write_text("\n".join(lines) + "\n")
    failed = tool("obj_dir/Vbench", folder=bench)
    assert failed.returncode and "FAIL: after block" in failed.stdout + failed.stderr
