import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pmlang as pm
from examples import lattice_fixtures
from pmlang.frontends.lattice.syntax import read_module
from pmlang.ops.sparse.tensors import calls_of
from tests.frontends.lattice.test_reader import FEEDS, KERNEL, artifact  # noqa: F401
from tests.ops.sparse.test_families import FAMILIES, Draws

sp = pm.sparse
CLOUD = {
    "x.coords": np.int32([[0, 0, 0, 0], [0, 1, 0, 0], [1, 3, 3, 1]]),
    "x.features": np.eye(3, dtype="f4"),
}


def run(graph, feeds):
    return pm.compile(graph, target="reference")(feeds)


def operations(folder):
    """Each operation's name, attributes and operands, whatever its values are called."""
    module = read_module(folder / "graph.mlir")
    known = dict(zip(dict(module.arguments), module.attributes["lattice.input_names"]))
    for operation in module.operations:
        attributes = {key: value for key, value in operation.attributes.items() if key != "accumulation"}
        text = f"{operation.name} {sorted(attributes.items())}".replace("o_zyx_i", "o_xyz_i")
        yield (described := f"{text} {[known[name] for name in operation.operands]}")
        known |= {name: hash((described, place)) for place, name in enumerate(operation.results)}


def assert_same_artifact(folder, written):
    assert sorted(operations(written)) == sorted(operations(folder)), folder
    ours, theirs = (read_module(place / "graph.mlir").attributes for place in (written, folder))
    for key in ("input_names", "input_roles", "output_names", "output_roles"):
        assert ours[f"lattice.{key}"] == theirs[f"lattice.{key}"]
    ours, theirs = (load_file(place / "weights.safetensors") for place in (written, folder))
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_array_equal(ours[name], values, name, strict=True)


@pytest.mark.parametrize("step", [19, pytest.param(1, marks=pytest.mark.slow)])
def test_exported_artifacts_are_written_as_they_were_read(shared_data, tmp_path, step):
    folders = sorted(path.parent for path in (shared_data / "lattice").glob("*/*/graph.mlir"))
    assert len(folders) == 110
    for folder in folders[::step]:
        graph = pm.pb_load(pm.pb_store(pm.from_lattice(folder), tmp_path))
        assert_same_artifact(folder, written := pm.to_lattice(graph, tmp_path / "written"))
        feeds = load_file(folder / "inputs.safetensors")
        np.testing.assert_equal(run(pm.from_lattice(written), feeds), run(graph, feeds))


@pytest.mark.parametrize("element", ["f32", "f16"])
def test_several_results_in_either_precision(artifact, tmp_path, element):  # noqa: F811
    folder = artifact(("f32", element), weights={"net.w": KERNEL.astype(element.replace("f", "float"))})
    graph = pm.from_lattice(folder)
    assert_same_artifact(folder, written := pm.to_lattice(graph, tmp_path / "written"))
    for name, values in run(pm.from_lattice(written), FEEDS).items():
        np.testing.assert_array_equal(values, run(graph, FEEDS)[name], strict=True)


def with_implied(feeds, written):
    """With the counts of rows that the format requires."""
    lacking = [
        name
        for name in read_module(written / "graph.mlir").attributes["lattice.input_names"]
        if name not in feeds
    ]
    return feeds | {name: [len(feeds[name.rpartition(".")[0]])] for name in lacking}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_random_models_keep_their_values(family, seed, tmp_path):
    with pm.Node(name="model") as graph:
        y = family(draws := Draws(sp, seed), sp)
        sp.output("y", y) if isinstance(y, sp.SparseTensor) else pm.output("y").write(y)
    if any(call.operator == "conv3d" and call.arguments["normalized"] for call in calls_of(graph)):
        with pytest.raises(pm.UnsupportedError, match="conv3d with normalized=True"):
            pm.to_lattice(graph, tmp_path)
        return
    written = pm.to_lattice(graph, tmp_path)
    got = run(pm.from_lattice(written), with_implied(draws.feeds, written))
    for name, values in run(graph, draws.feeds).items():
        np.testing.assert_allclose(got[name], values, 1e-6, 1e-6, strict=True)


def small_network(make=lambda x: x, **settings):
    rng = np.random.default_rng(0)
    with pm.Node(name="small") as graph:
        x = sp.input("x", 3, **settings)
        x = sp.subm_conv3d(x, pm.state('a "b"', rng.normal(size=(4, 3, 3, 3, 3)).astype("f4")))
        x = sp.layer_norm(sp.subm_conv3d(x, rng.normal(size=(4, 3, 1, 1, 4)).astype("f4"), normalized=True))
        x = make(sp.activation(sp.linear(x, pm.state("head", rng.normal(size=(2, 4)).astype("f4"))), "exp"))
        pm.output("y").write(sp.global_pool(x, "sum"))
    return graph


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_are_packed_if_asked(tmp_path, bits):
    graph = small_network()
    read = pm.from_lattice(pm.to_lattice(graph, tmp_path, bits=bits, group_size=8))
    assert (tmp_path / "graph.mlir").read_text().count(f"<int{bits}, group_size = 8, scale_dtype = f16") == 2
    for name in ('a "b"', "head"):
        packed = sp.pack(graph[name].init_value, bits, 8)
        np.testing.assert_array_equal(read[f"{name}.weight"].init_value, packed.codes, strict=True)
        with pm.Node() as decoding:
            decoded = packed.decoded(graph[name].dims[-1], is_matrix=name == "head")
        graph[name].init_value = decoding(decoded)
    np.testing.assert_allclose(run(read, CLOUD | {"x.active": [3]})["y"], run(graph, CLOUD)["y"], 1e-5)


def test_trained_weights_are_written(tmp_path):
    model = small_network(spatial_range=(2, 4, 4, 4))
    trainer = pm.Trainer(pm.create_training_graph(model, "mse"), target="reference")
    trainer.step(CLOUD | {"target": np.zeros((2, 2), "f4")})
    read = pm.from_lattice(pm.to_lattice(trained := trainer.trained(model), tmp_path))
    assert (read["head"].init_value != model["head"].init_value).any()
    np.testing.assert_allclose(run(read, CLOUD | {"x.active": [3]})["y"], run(trained, CLOUD)["y"], 1e-6)


def own_formula(x):
    r, c = pm.indices(*x.features.dims)
    (doubled := pm.temp("doubled"))[r, c] = 2 * x.features[r, c]
    return x.with_features(doubled)


def library_layer(x):
    pm.softplus(x.features, out := pm.temp(), name="bend")
    return x.with_features(out)


def counting(x):
    calls = pm.state("calls", np.zeros(1))
    calls += 1
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (own_formula, "the formula of 'doubled'"),
        (library_layer, r"the layer 'bend' \(softplus\)"),
        (lambda x: x.with_features(pm.sin(x.features)), "'sin'"),
        (counting, "the state 'calls'"),
        (lambda x: sp.linear(x, pm.input("w", (2, 2))), "depends on the input 'w'"),
        (lambda x: sp.linear(x, pm.state("w", shape=(2, 2))), "without values: 'w'"),
        (lambda x: sp.activation(x, "leaky_relu", alpha=pm.parameter("slope")), "'slope' as the alpha"),
        (lambda x: sp.conv3d(x, np.ones((1, 3, 1, 1, 2)), normalized=True), "conv3d with normalized=True"),
        (lambda x: sp.pool3d(x, kernel_size=3), "the spatial range at which pool3d clips"),
    ],
)
def test_refusals_name_their_cause_and_change_no_file(tmp_path, make, message):
    pm.to_lattice(small_network(sp.pool3d, spatial_range=(2, 4, 4, 4)), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(pm.UnsupportedError, match=f"can't hold .*{message}") as caught:
            pm.to_lattice(small_network(make, spatial_range=(2, 4, 4, 4)), folder)
        assert caught.value.at.file == __file__
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_formula_that_a_pass_has_edited_is_refused(tmp_path):
    @pm.register_pass
    def halved(node, ctx):
        if node.op_name.endswith("exp"):
            node.args = (0.5,)

    with pytest.raises(pm.UnsupportedError, match="the formula of activation as a pass"):
        pm.to_lattice(halved(small_network()), tmp_path)


@pytest.mark.parametrize(("cases", "steps"), [(2, 0), pytest.param(16, 2, marks=pytest.mark.slow)])
def test_a_set_of_fixtures_is_seeded_and_replays(tmp_path, capsys, cases, steps):
    for place in "ab":
        lattice_fixtures.main(
            ["write", f"{tmp_path}/{place}/set", f"--cases={cases}", f"--train-steps={steps}"]
        )
    assert (tmp_path / "a/set.tar.gz").read_bytes() == (tmp_path / "b/set.tar.gz").read_bytes()
    assert not lattice_fixtures.main(["replay", f"{tmp_path}/a/set.tar.gz", "--target=reference"])
    assert f"{cases} of {cases} cases pass" in capsys.readouterr().out
    (expected,) = tmp_path.glob("b/set/0000_*/expected.safetensors")
    save_file({"output": load_file(expected)["output"] + 1}, expected)
    assert lattice_fixtures.main(["replay", f"{tmp_path}/b/set", "--target=reference"])
    assert f"{expected.parent.name}: an error of 1" in capsys.readouterr().out
