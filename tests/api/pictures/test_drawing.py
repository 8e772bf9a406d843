import json
import subprocess
from xml.etree import ElementTree

import pytest
from IPython.core.formatters import DisplayFormatter

import pmlang as pm
from pmlang.api.pictures.drawing import MAX_BOXES
from tests.learners import recommender, regression


def read(drawing):
    """The lines in each box, and the arrows, as Graphviz lays them out."""
    layout = json.loads(
        subprocess.run(["dot", "-Tjson"], input=drawing.dot.encode(), capture_output=True, check=True).stdout
    )
    boxes = [[each["text"] for each in box["_ldraw_"] if "text" in each] for box in layout["objects"]]
    return boxes, [(boxes[each["tail"]][0], boxes[each["head"]][0]) for each in layout.get("edges", ())]


def test_a_formula_is_drawn_as_it_was_written_without_its_sizes():
    boxes, arrows = read(pm.draw(regression()))
    terms, guess = "terms = x[i] * w[i]", "guess = sum([i], terms)"
    assert {("x", terms), ("w", terms), (terms, guess), (guess, "error = guess - y")} <= set(arrows)
    assert ["x", "[m]"] in boxes and not any(
        box[0].startswith(("last", "i =")) or box == ["m"] for box in boxes
    )


def test_a_network_has_a_box_for_each_layer_and_its_skip_connections():
    boxes, arrows = read(pm.draw(pm.models.resnet18()))
    titles = [box[0] for box in boxes]
    assert (titles.count("conv_bias"), titles.count("elem_add"), titles[0], titles[-1]) == (
        20,
        8,
        "input",
        "output",
    )
    assert len(arrows) == len(boxes) - 1 + 8


def test_a_reader_follows_the_version_that_it_saw():
    with pm.Node(name="versions") as graph:
        x, t, i = pm.input("x", shape=4), pm.temp("t", shape=4), pm.index(0, 3, name="i")
        pm.relu(x, t)
        pm.elem_tanh(t, pm.output("early"))
        t[i] = x[i]
        pm.elem_sigmoid(t, pm.output("late"))
    arrows = read(pm.draw(graph))[1]
    assert {("relu", "elem_tanh"), ("t[i] = x[i]", "elem_sigmoid")} <= set(arrows)
    assert ("relu", "elem_sigmoid") not in arrows


def test_statements_and_scalars_have_a_box_each():
    assert ["guess[] = sum([i < 3], terms[i])"] in read(pm.draw(regression(), "program", {"m": 3}))[0]
    titles = [box[0] for box in read(pm.draw(regression(), "scalar", {"m": 3}))[0]]
    assert [titles.count(symbol) for symbol in "*+-"] == [9, 2, 4]


def test_many_scalars_are_counted_by_array():
    drawing = pm.draw(recommender(), "scalar", {"m": 300, "k": 100})
    boxes, arrows = read(drawing)
    assert ["guess", "29,700 add"] in boxes and ("y", "error") in arrows and "array" in drawing.note


def test_a_graph_too_large_to_lower_is_counted_by_layer():
    boxes, _ = read(pm.draw(pm.models.resnet18(), "scalar"))
    assert f"{64 * 112 * 112 * 3 * 7 * 7:,} mul" in next(box[1] for box in boxes if box[0] == "conv1")


def test_a_node_that_was_kept_whole_is_joined_to_its_scalars():
    with pm.Node(name="mixed") as graph:
        t, y, i = pm.temp("t", shape=3), pm.temp("y", shape=3), pm.index(0, 2)
        t[i] = pm.input("x", shape=3)[i] * 2
        pm.relu(t, y)
        pm.output("z")[i] = y[i] + 1
    arrows = read(pm.draw(pm.Lower(["relu"])(pm.NormalizeGraph({})(graph))))[1]
    assert "relu" in dict(arrows) and "relu" in dict(arrows).values()


@pytest.mark.parametrize("level", ["graph", "program"])
@pytest.mark.parametrize("steps", [250, 3000])
def test_a_long_chain_with_long_arrows_is_summarised(level, steps):
    with pm.Node(name="chain") as graph:
        value = x = pm.input("x", shape=2)
        for _ in range(steps):
            value = value * x
        pm.output("y").write(value)
    drawing = pm.draw(graph, level)
    boxes, _ = read(drawing)
    counts = [part.split() for box in boxes for line in box[1:] for part in line.split(", ")]
    assert len(boxes) < MAX_BOXES and "run of steps" in drawing.note
    assert sum(int(each[0]) for each in counts if each[-1].endswith("mul")) == steps


@pytest.mark.parametrize(
    "name", ['"]; 9 [URL="x', "<b>&amp;</b>", r"a\Nb\Gc\\d\n\\", '<img src="x.png"/>', "é→\0"]
)
@pytest.mark.parametrize("level", ["graph", "program", "scalar"])
def test_a_name_stays_text(name, level, tmp_path):
    with pm.Node(name=name) as graph:
        pm.output("y").write(pm.input(name, shape=()) + 1)
    pm.draw(graph, level).save(tmp_path / "graph.svg")
    marks = list(ElementTree.parse(tmp_path / "graph.svg").iter())
    assert name.replace("\0", "\ufffd") in [each.text for each in marks]
    assert not any(each.tag.endswith("image") or "href" in str(list(each.attrib)) for each in marks)


@pytest.mark.parametrize(
    ("suffix", "start"), [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")]
)
def test_formats(suffix, start, tmp_path):
    pm.draw(regression()).save(path := tmp_path / f"graph.{suffix}")
    assert path.read_bytes().startswith(start)


def test_notebooks_show_a_picture_or_else_the_listing(monkeypatch, tmp_path):
    subprocess.run(["dot", "-V"], check=True)

    def shown(value):
        return DisplayFormatter().format(value)[0]

    graph = regression()
    assert "terms" in shown(graph)["image/svg+xml"] and list(shown(graph["x"])) == ["text/plain"]
    assert "<svg" in shown(pm.Lower()(pm.NormalizeGraph({"m": 2})(graph)))["image/svg+xml"]
    monkeypatch.setenv("PATH", "")
    assert shown(graph) == {"text/plain": repr(graph)}
    with pytest.raises(pm.UnsupportedError, match="Install Graphviz"):
        pm.draw(graph).save(tmp_path / "graph.svg")
    assert not list(tmp_path.iterdir())
