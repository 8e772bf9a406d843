import json

import numpy as np

import pmlang as pm
from tests.learners import elements, regression


def test_entries_link_both_ways_and_carry_samples(tmp_path):
    x, w, path = np.array([1, 2]), np.array([3, 4]), tmp_path / "graph.json"
    samples = elements("x", x) | elements("w", w) | {"y": 1, "unknown": 0}
    entries, lowered = pm.generate_tabla(regression(), {"m": 2}, path, samples, add_kwargs=True)
    by_id = {entry["id"]: entry for entry in entries}
    assert json.loads(path.read_text()) == entries and 2 not in by_id  # the unused size leaves a gap
    for entry in entries:
        assert entry["children"] == [
            each["id"] for each in entries[2:] + entries[:2] if entry["id"] in each["parents"]
        ]
    assert [(by_id[k]["dataType"], by_id[k]["computed"]) for k in by_id[1]["parents"]] == [
        ("state", -7),
        ("state", -16),
    ]
    reloaded = pm.pb_load(pm.pb_store(lowered, tmp_path))
    assert (
        by_id[reloaded["error"].kwargs["tabla_id"]]["operation"]
        == reloaded["error"].kwargs["tabla_op"]
        == "-"
    )


def test_fractions_and_other_operations_are_kept(tmp_path):
    with pm.Node(name="g") as graph:
        x, i = pm.input("x", shape=2), pm.index(0, 1)
        pm.output("y")[i] = pm.exp(x[i] * 0.5) / 0.5
    entries, _ = pm.generate_tabla(graph, {}, tmp_path / "graph.json")
    assert [each["operation"] for each in entries[4:]] == [
        "0.5",
        "*",
        "*",
        "exp",
        "exp",
        "truediv",
        "truediv",
    ]


def test_polymaths_own_output_is_reproduced(shared_data, tmp_path):
    folder = shared_data / "polymath" / "written"
    for name, sizes in (("neuron", {"n": 3}), ("matvec", {"r": 2, "c": 3})):
        entries, _ = pm.generate_tabla(
            pm.pb_load(folder / f"{name}.coarse.srdfg"), sizes, tmp_path / "graph.json"
        )
        assert entries == json.loads((folder / f"{name}.tabla.json").read_text())
