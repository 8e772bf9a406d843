from collections import Counter

import numpy as np
import pytest

import pmlang as pm
from pmlang.proto import polymath_pb2 as pb
from tests.learners import elements


def node(name, python_class, *args, children=(), shape=(), **kwargs):
    extents = [pb.Node.Extent(number=each) for each in shape]
    op_name = python_class.rpartition(".")[2]
    message = pb.Node(
        name=name, op_name=op_name, python_class=f"polymath.srdfg.{python_class}", shape=extents
    )
    message.args.extend(map(attribute, args))
    message.children.extend(children)
    for key, value in kwargs.items():
        message.kwargs[key].CopyFrom(pb.Attribute(type=8, text=value.encode()))
    return message


def attribute(value):
    if isinstance(value, int):
        return pb.Attribute(type=6, integer=value)
    if isinstance(value, str):
        return pb.Attribute(type=17, text=value.encode())
    return pb.Attribute(type=34, texts=[each.encode() for each in value])


def shifting_graph(target="_operator.add"):
    children = [
        node("x", "nodes.input", shape=[4]),
        node("y", "nodes.output", shape=[3]),
        node("i", "index.index", 0, 2),
        node("next", "index.index_op", "i", 1, target=target),
        node("x(next,)", "base.var_index", "x", ["next"]),
        node("y0", "nodes.write", "x(next,)", ["i"], "y", alias="y"),
    ]
    return node("shift", "base.Node", children=children)


def saved(message, folder):
    (folder / "graph.srdfg").write_bytes(message.SerializeToString())
    return folder / "graph.srdfg"


def test_subscripts_survive(tmp_path):
    assert pm.pb_load(saved(shifting_graph(), tmp_path))("y", x=[1, 2, 3, 4]).tolist() == [2, 3, 4]


def test_division_of_indices_and_unwritten_elements_keep_polymath_s_meaning(tmp_path):
    children = [
        node("y", "nodes.output", shape=[4]),
        node("i", "index.index", 0, 3),
        node("half", "index.index_op", "i", 2, target="_operator.truediv"),
        node("y(half,)", "base.var_index", "y", ["half"]),
        node("total", "base.slice_op", "y(half,)", "half", target="_operator.add"),
        node("y0", "nodes.write", "total", ["i"], "y", alias="y"),
    ]
    assert pm.pb_load(saved(node("g", "base.Node", children=children), tmp_path))("y").tolist() == [
        0,
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("target", ["os.system", "builtins.eval", "numpy.load"])
def test_a_function_that_a_file_names_is_never_used(tmp_path, target):
    with pytest.raises(pm.FileFormatError, match=target.partition(".")[2]):
        pm.pb_load(saved(shifting_graph(target), tmp_path))


def test_a_users_template_is_rebuilt_from_its_body(tmp_path):
    graph = shifting_graph()
    x, y, *body = graph.children
    template = node("layer", "user.shifted", "x", "y", children=[x, y, *body])
    loaded = pm.pb_load(saved(node("g", "base.Node", children=[x, y, template, body[-1]]), tmp_path))
    assert list(loaded.nodes) == ["x", "y", "layer", "y0"] and loaded["layer"].op_name == "shifted"
    assert loaded("y", x=[1, 2, 3, 4]).tolist() == [2, 3, 4]


def test_damage_gives_a_format_error(tmp_path, rng):
    whole, path = shifting_graph().SerializeToString(), tmp_path / "damaged.srdfg"
    refused = 0
    for _ in range(400):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(0, len(whole), 2)] = rng.integers(0, 128, 2)
        path.write_bytes(damaged.tobytes())
        try:
            pm.pb_load(path)
        except pm.FileFormatError:
            refused += 1
    assert refused > 200


def test_published_programs_match_their_expected_values(shared_data):
    paths = sorted((shared_data / "polymath" / "written").glob("*.srdfg"))
    assert len(paths) == 28
    for path in paths:
        graph, data = pm.pb_load(path), np.load(path.with_suffix("").with_suffix(".npz"))
        feeds = {key[3:]: data[key] for key in data if key.startswith("in.")}
        (result,) = [key for key in data if key.startswith("out.")]
        np.testing.assert_allclose(graph(result[4:], feeds), data[result], rtol=1e-6, err_msg=path.name)
        assert list(pm.compile(graph, target="reference")(feeds)) == [result[4:]]


def test_a_published_lowered_file_takes_elements(shared_data):
    folder = shared_data / "polymath" / "written"
    data = np.load(folder / "dot.npz")
    feeds = elements("a", data["in.a"]) | elements("b", data["in.b"])
    assert np.isclose(pm.pb_load(folder / "dot.lowered.srdfg")("total/total(8,)", feeds), data["out.total"])


def test_published_networks_open_with_weights_to_feed(shared_data, rng):
    for path in sorted(shared_data.glob("*/srdfg/[lr]*.srdfg")):
        binding = pm.to_program(pm.pb_load(path))
        assert len(binding.outputs) == 1 and not binding.defaults
    lenet = pm.pb_load(shared_data / "polymath" / "srdfg" / "lenet.srdfg")
    counts = Counter(each.op_name for each in lenet.nodes.values())
    assert (len(lenet.nodes), counts["conv"], counts["avg_pool"], counts["gemm"]) == (44, 3, 2, 2)
    feeds = {
        name: rng.normal(size=each.shape)
        for name, each in lenet.nodes.items()
        if each.op_name in ("input", "state")
    }
    with pytest.raises(pm.FeedError, match=r"holds no values for \d+ of its states \(conv1.weight, "):
        lenet("output", {name: x for name, x in feeds.items() if name != "conv1.weight"})
    assert lenet("output", feeds).shape == (1, 10)


def test_the_older_schema_reproduces_its_recorded_values(shared_data):
    for name in ("svm_wifi_30_20", "svm_wifi_inf_30_20"):
        graph = pm.pb_load(shared_data / "polymath" / "srdfg" / f"{name}.srdfg")
        recorded = {
            key: each.kwargs["computed"] for key, each in graph.nodes.items() if "computed" in each.kwargs
        }
        feeds = {key: value for key, value in recorded.items() if not graph[key].args}
        results = [key for key in recorded if key not in feeds]
        assert len(results) >= 30 and list(graph(results, feeds)) == [recorded[key] for key in results]
