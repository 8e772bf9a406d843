import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import pmlang as pm
from pmlang.proto import srdfg_pb2 as pb
from tests.learners import regression, regression_step

FIXTURES = Path(__file__).parents[1] / "fixtures"


class scaled(pm.Template):
    def define_graph(self, x, y, activation=pm.tanh):
        (i,) = pm.indices(x.shape[0])
        y[i] = activation(x[i] * np.float32(0.5))


def with_templates():
    with pm.Node(name="templates") as graph:
        x, w = pm.input("x", shape=pm.parameter("n")), pm.state("w", init_value=np.arange(6.0).reshape(2, 3))
        hidden = pm.temp("hidden")
        scaled(x, hidden, name="own")
        pm.dense(hidden, w, pm.output("y"), name="library")
    return graph


def lowered_regression():
    return pm.Lower({})(pm.NormalizeGraph({"m": 3})(regression()))


def sealed(message):
    """The bytes of a file with a right checksum, whatever it holds."""
    message.ClearField("checksum")
    body = message.SerializeToString()
    return body + pb.File(checksum=1).SerializeToString()[:-4] + zlib.crc32(body).to_bytes(4, "little")


def test_files_of_version_1_open():
    x, w = np.array([1.0, 2, 3]), np.array([0.5, -1, 2])
    for level in ("graph", "normalized", "lowered"):
        graph = pm.pb_load(FIXTURES / f"regression.{level}.v1.srdfg")
        np.testing.assert_allclose(graph("w", x=x, y=2, w=w), regression_step(x, 2, w))
    for level in ("graph", "mixed"):
        graph = pm.pb_load(FIXTURES / f"templates.{level}.v1.srdfg")
        np.testing.assert_allclose(graph("y", x=x), np.arange(6.0).reshape(2, 3) @ np.tanh(x / 2))


@pytest.mark.parametrize("level", ["graph", "normalized", "lowered"])
def test_files_of_version_1_keep_the_meanings_that_have_changed(level, tmp_path):
    """The expected values are those that pmlang 0.1.0 gave, from the graph that it stored here."""
    feeds = {"x": np.arange(1.0, 6), "ids": np.array([2, 0, 2, 2, 0]), "a": np.array([[1.0, 2], [3, 4]])}
    expected = {
        "halves": [0, 0, 2, 2, 4],  # i / 2 + i / h, where h is 2
        "pairs": [1, 1, 3, 3, 5],  # x[(i / 2) * 2]
        "whole": [1, 2, 3, 4, 5],  # of shape n / 2 * 2
        "counts": [1, 0, 1],  # counts[ids[i]] += 1
        "shifted": [1, 3, 3, 4, 5],  # shifted[k] = shifted[k - 1] + x[k]
        "w": [1, 1],  # w -= 0.5 * w
        "turned": [[1, 3], [2, 4]],  # (w[q] * a[p, q])[p, q]
        "same": 0,  # where(n == h, 1, 0)
    }
    loaded = pm.pb_load(FIXTURES / f"meanings.{level}.v1.srdfg")
    for graph in (loaded, pm.pb_load(pm.pb_store(loaded, tmp_path))):
        compiled = pm.compile(graph, list(expected), target="reference")(feeds)
        for name, values in expected.items():
            assert graph(name, feeds).tolist() == compiled[name].tolist() == values, name


def test_files_of_version_1_keep_python_s_arithmetic_on_parameters(tmp_path):
    loaded = pm.pb_load(FIXTURES / "parameters.graph.v1.srdfg")  # ~(p < 0) and p ** 0.5
    for graph in (loaded, pm.pb_load(pm.pb_store(loaded, tmp_path))):
        assert graph(["inverted", "root"], p=-4) == (-2, pytest.approx(2j))


def test_a_users_template_runs_without_its_class(tmp_path):
    graph = with_templates()
    loaded = pm.pb_load(pm.pb_store(graph, tmp_path))
    assert (type(loaded["own"]), loaded["own"].op_name, type(loaded["library"])) == (
        pm.Template,
        "scaled",
        pm.dense,
    )
    assert loaded.func_hash() == graph.func_hash()
    np.testing.assert_array_equal(loaded("y", x=[1, 2, 3]), graph("y", x=[1, 2, 3]))


@pytest.mark.parametrize(
    "value",
    [
        2**40,
        -(2**70),
        np.float32(0.1),
        -0.0,
        1j,
        "é\n",
        b"\0",
        (1, [None, {"k": True}]),
        slice(1, None),
        range(3),
    ],
)
def test_attributes_keep_their_value_and_type(tmp_path, value):
    loaded = pm.pb_load(pm.pb_store(pm.Node(name="g", note=value), tmp_path)).kwargs["note"]
    assert (type(loaded), repr(loaded)) == (type(value), repr(value))


def test_equal_weights_are_stored_once(tmp_path, rng):
    weights = rng.random((100, 100))
    with pm.Node(name="g") as graph:
        x = pm.input("x", shape=100)
        for k, copy in enumerate([weights, weights.copy(), np.asfortranarray(weights)]):
            pm.dense(x, pm.state(f"w{k}_", init_value=copy), pm.output(f"y{k}_"))
    assert pm.pb_store(graph, tmp_path).stat().st_size < 1.1 * weights.nbytes


def test_the_same_graph_gives_the_same_bytes_in_any_process(tmp_path):
    script = "import sys, pmlang as pm; from tests.proto.test_files import *\n"
    script += "for g in with_templates(), lowered_regression(): pm.pb_store(g, sys.argv[1])"
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run(
            [sys.executable, "-c", script, tmp_path / seed],
            check=True,
            env=environment,
            cwd=FIXTURES.parents[1],
        )
    for graph in (with_templates(), lowered_regression()):
        again = pm.pb_store(pm.pb_load(pm.pb_store(graph, tmp_path)), tmp_path / "again")
        assert (
            len({(folder / again.name).read_bytes() for folder in tmp_path.iterdir() if folder.is_dir()}) == 1
        )


def test_every_truncation_and_flipped_byte_is_refused(tmp_path):
    whole, path = pm.pb_store(lowered_regression(), tmp_path).read_bytes(), tmp_path / "damaged.srdfg"
    for at in [*range(16), *range(16, len(whole), 37), len(whole) - 1]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(pm.FileFormatError, match=r"damaged\.srdfg can't be loaded"):
                pm.pb_load(path)


def nested_too_deeply(file):
    for depth in range(200):
        file.graph.nodes.add(kind="Node", name=f"n{depth}", parent=len(file.graph.nodes) - 1)


def named(file, name):
    return next(position for position, each in enumerate(file.graph.nodes) if each.name == name)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda f: setattr(f, "version", 3), "version 3"),
        (lambda f: setattr(f.graph.nodes[1], "kind", "os.system"), "unknown kind"),
        (lambda f: setattr(f.graph.nodes[named(f, "last")], "op_name", "import_module"), "not a valid"),
        (
            lambda f: setattr(f.graph.nodes[named(f, "error")].args[1], "node", named(f, "slope")),
            "depends on itself",
        ),
        (lambda f: setattr(f.graph.nodes[named(f, "error")].args[1], "node", 999), "node 999"),
        (lambda f: f.graph.nodes[0].children.append(0), "contains itself"),
        (lambda f: (f.graph.arrays.add(dtype="float64", shape=[2**40]), f.data.append(b"x")), "has 1 bytes"),
        (nested_too_deeply, "nest more than"),
    ],
)
def test_a_well_sealed_but_invalid_file_is_refused(tmp_path, edit, words):
    path = pm.pb_store(regression(), tmp_path)
    file = pb.File.FromString(path.read_bytes())
    edit(file)
    path.write_bytes(sealed(file))
    with pytest.raises(pm.FileFormatError, match=words):
        pm.pb_load(path)


@pytest.mark.parametrize("make", [with_templates, lowered_regression])
def test_random_damage_behind_a_right_checksum_is_refused_or_loads(tmp_path, rng, make):
    path = pm.pb_store(make(), tmp_path)
    body, refused = np.frombuffer(path.read_bytes(), np.uint8), 0
    for _ in range(500):
        damaged = body.copy()
        damaged[rng.integers(14, len(body) - 6)] = rng.integers(0, 40)
        path.write_bytes(damaged[:-4].tobytes() + zlib.crc32(damaged[:-6]).to_bytes(4, "little"))
        try:
            pm.pb_load(path)
        except pm.FileFormatError:
            refused += 1
    assert 100 < refused < 500


def test_a_kill_while_storing_leaves_the_old_file(tmp_path):
    path = pm.pb_store(regression(), tmp_path)
    before = path.read_bytes()
    script = "import os, sys, pmlang as pm; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    script += "pm.pb_store(pm.Node(name='regression'), sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    assert path.read_bytes() == before


def test_a_graphs_name_cannot_lead_out_of_the_folder(tmp_path):
    with pytest.raises(ValueError, match="outname"):
        pm.pb_store(pm.Node(name="../escape"), tmp_path)


@pytest.mark.slow
def test_a_model_above_two_gibibytes(tmp_path):
    weights = np.zeros(2**29 + 1000, np.float32)
    weights[-1] = 7
    with pm.Node(name="large") as graph:
        pm.state("w", init_value=weights)[len(weights) - 1].set_name("last")
    assert pm.pb_load(pm.pb_store(graph, tmp_path))("last") == 7
