import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pmlang as pm
from pmlang.api.explore.results import is_on_front
from pmlang.backends import genesys, tabla
from tests.learners import recommender, regression

UNITS = {"NUM_PUS": [1, 2, 4]}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep(vary=UNITS, graph=None, m=64, **options):
    return pm.explore(
        graph or regression(), vary, shapes={"m": m}, **{"jobs": 1, "output": "out.csv"} | options
    )


def saved():
    with open("out.csv", newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize("jobs", [1, 2])
def test_rows_are_what_compiling_each_design_gives(jobs):
    graph = pm.models.lenet()
    found = pm.explore(graph, {"ARRAY_N": [8, 16], "IBUF_DEPTH": [1, 256]}, output="out.csv", jobs=jobs)
    assert [(row["ARRAY_N"], row["IBUF_DEPTH"]) for row in found.rows] == [
        (8, 1),
        (8, 256),
        (16, 1),
        (16, 256),
    ]
    for row, cells in zip(found.rows, saved(), strict=True):
        if row["IBUF_DEPTH"] == 1:
            assert "IBUF_DEPTH is 1" in cells["reason"] and (cells["cycles"], cells["pareto"]) == ("", "0")
            continue
        lanes = dict.fromkeys(["ARRAY_N", "ARRAY_M"], row["ARRAY_N"])
        program = genesys.compile_graph(graph, genesys.DEFAULT_CONFIG | lanes | {"IBUF_DEPTH": 256})
        run = program.simulate()
        expected = [run.cycles, run.dram_bytes, program.hag.on_chip_bytes]
        assert [int(cells[name]) for name in ("cycles", "dram_bytes", "on_chip_bytes")] == expected
        assert float(cells["utilisation"]) == pytest.approx(run.array_use, abs=1e-4)


def test_the_keys_say_that_tabla_is_meant_and_each_model_has_its_own_front():
    graphs, shapes = [regression(), recommender()], {"m": 32, "k": 4}
    found = pm.explore(graphs, UNITS | {"DATA_DEPTH": [1, 512, 1024]}, shapes=shapes, jobs=1)
    last = tabla.compile_graph(graphs[1], {"NUM_PUS": 4, "DATA_DEPTH": 1024}, shapes).simulate()
    assert found.rows[-1]["cycles"] == last.cycles and "DATA_DEPTH" in found.rows[0]["reason"]
    assert {row["model"] for row in found.front} == {"regression", "recommender"}
    assert all(row["DATA_DEPTH"] < 1024 for row in found.front)


@pytest.mark.parametrize(
    "base", [genesys.GENESYS_CFG, genesys.parse_cfg()], ids=["every key", "older schema"]
)
@pytest.mark.parametrize(
    "vary",
    [{"array_n": [8, 16]}, {"SIMD_WIDTH": [8, 16]}, {"DATA_WIDTH": [4, 8]}, {"IBUF_CHANNEL_BW": [64, 512]}],
)
def test_keys_that_are_tied_to_a_varied_one_follow_it(base, vary):
    Path("base.json").write_text(json.dumps(base))
    first, second = pm.explore(pm.models.lenet(), vary, "base.json", jobs=1).rows
    assert (first["reason"], second["reason"]) == ("", "") and first["cycles"] != second["cycles"]


def test_keys_vary_together():
    rows = sweep({("NUM_PUS", "PES_PER_PU"): [(1, 4), 2, (2, 2)]}).rows
    assert [(row["NUM_PUS"], row["PES_PER_PU"], row["elements"]) for row in rows] == [(1, 4, 4), (2, 2, 4)]


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=30), st.integers(2, 3))
def test_the_front_is_what_nothing_beats(rows, columns):
    costs = np.array(rows)[:, :columns]
    expected = [not any((other <= own).all() and (other < own).any() for other in costs) for own in costs]
    assert is_on_front(costs).tolist() == expected


def test_more_utilisation_is_better():
    found = sweep(pareto=["utilisation", "on_chip_bytes"])
    assert [row["NUM_PUS"] for row in found.front] == [1]


def test_a_sweep_that_was_stopped_or_has_grown_resumes():
    def stop(done, total):
        if done == 2:
            raise KeyboardInterrupt

    vary = {"DATA_DEPTH": [1, 64, 128], "NUM_PUS": [1]}
    with pytest.raises(KeyboardInterrupt):
        sweep(vary, m=100, progress=stop)
    assert len(saved()) == 2
    calls = []
    resumed, text = (
        sweep(vary, m=100, progress=lambda *call: calls.append(call)),
        Path("out.csv").read_bytes(),
    )
    assert calls == [(2, 3), (3, 3)] and resumed.rows == sweep(vary, m=100, output="fresh.csv").rows
    assert text == Path("fresh.csv").read_bytes()
    assert sweep(vary | {"NUM_PUS": [2, 1]}, m=100).resumed == 3


def test_results_of_another_sweep_are_never_taken():
    other = regression()
    with other:
        pm.output("more").write(other["guess"] * 2)
    for changed in ({"m": 65}, {"graph": other}, {"config": {"PES_PER_PU": 2}}):
        sweep()
        found = sweep(**changed)
        assert found.resumed == 0 and found.rows == sweep(**changed, output=None).rows


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda data: data[:-30], 2),
        (lambda data: data.replace(b"regression,1,", b"regression,1,9"), 2),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\r\n", b"\n"), 3),
        (lambda data: data.replace(b",", b";"), 3),
        (lambda data: data.decode().replace(",", "\t").encode("utf-16"), 3),
        (lambda data: b"Designs, by caf\xe9 light\r\n\r\n" + data + b"\r\n,,\r\n", 3),
    ],
)
def test_rows_that_were_damaged_or_edited_are_measured_again(change, kept):
    rows = sweep().rows
    Path("out.csv").write_bytes(changed := change(Path("out.csv").read_bytes()))
    again = sweep()
    assert (again.resumed, again.rows) == (kept, rows)
    assert kept < 3 or Path("out.csv").read_bytes() == changed
    assert sweep().resumed == 3


@pytest.mark.parametrize(
    "contents",
    [
        b"name,age\nAda,36\n",
        b"model,cycles\n",
        b"PK\3\4\0\xff",
        pytest.param(b"x" * 999_999, id="one long cell"),
    ],
)
def test_a_file_that_is_not_a_sweep_is_refused(contents):
    Path("out.csv").write_bytes(contents)
    with pytest.raises(pm.FileFormatError, match="isn't a sweep's file"):
        sweep()
    assert Path("out.csv").read_bytes() == contents


@pytest.mark.parametrize("other", [{"vary": {"NUM_PUS": [8]}}, {"vary": {"PES_PER_PU": [2]}}, {"m": 9}])
def test_an_earlier_sweep_is_kept_and_still_resumes(other):
    sweep()
    before = saved()
    found = sweep(**other)
    assert found.kept == 3 and len(saved()) == 3 + len(found.rows)
    assert all(old.items() <= new.items() for old, new in zip(before, saved()))
    assert sweep().resumed == 3 and sweep(**other).resumed == len(found.rows)


def test_what_the_user_added_stays_with_its_row():
    sweep({"NUM_PUS": [4, 1]})
    header, four, one = Path("out.csv").read_text().splitlines()
    copy = four.replace("regression,4", "regression,400")
    lines = [f"note,{header},note", f"guess,{copy}", f'"a, b",{four},=B2,more', f"slow,{one}", "total"]
    Path("out.csv").write_text("\n".join(lines))

    def edit_meanwhile(done, total):
        if done == 2:
            Path("out.csv").write_text(Path("out.csv").read_text().replace("slow", "small"))

    assert sweep(progress=edit_meanwhile).resumed == 2
    with open("out.csv", newline="") as stream:
        rows = list(csv.reader(stream))
    notes = [["note", "NUM_PUS"], ["guess", "400"], ["small", "1"], ["", "2"], ["total"], ["a, b", "4"]]
    assert [row[0:3:2] for row in rows] == notes
    assert (rows[0][-1], rows[-1][-2:]) == ("note", ["=B2", "more"])


def test_a_file_of_the_first_release_keeps_its_rows_beside_the_new_ones():
    shutil.copy(Path(__file__).parents[2] / "fixtures" / "sweep-0.1.0.csv", "out.csv")
    before = saved()
    found = sweep()
    assert all(old.items() <= new.items() for old, new in zip(before, saved()[:3], strict=True))
    assert [int(row["cycles"]) for row in saved()[3:]] == [row["cycles"] for row in found.rows]
    assert sweep().resumed == 3


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "\t=x", '=a,"b"\n<script>&\0'])
def test_a_name_stays_text_in_the_file_and_the_plot(name):
    sweep(graph={name: regression()}).plot("out.svg")
    assert {row["model"] for row in saved()} == {f"'{name}"}
    marks = list(ElementTree.parse("out.svg").iter())
    assert sum(each.tag.endswith("circle") for each in marks) == 3
    assert not any(each.tag.endswith("script") for each in marks)


def test_a_model_that_the_host_runs_alone_is_on_no_front():
    with pm.Node(name="counts") as graph:
        pm.scatter_add(pm.output("y", 10), [pm.input("ids", 20, dtype="int32")[pm.index(0, 19)]], 1)
    (row,) = pm.explore(graph, {"ARRAY_N": [8]}).rows
    assert "nothing in 'counts' runs on GeneSys" in row["reason"] and not row["pareto"]
    assert [step.operation for step in genesys.compile_graph(graph).simulate().host_steps] == ["scatter"]


def test_a_sweep_with_no_feasible_point_has_a_plot():
    sweep({"NUM_PUS": [0]}).plot("out.svg")
    assert "1 infeasible" in Path("out.svg").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vary": {"NUM_PU": [1]}}, "did you mean 'NUM_PUS'"),
        ({"vary": {"NUM_PUS": []}}, "no values"),
        ({"vary": {"NUM_PUS": [1.5]}}, "whole number"),
        ({"vary": {"NUM_PUS": [1], "num_pus": [2]}}, "varied twice"),
        ({"vary": {"NUM_PUS": [(1, 2)]}}, "at once"),
        ({"vary": {"NUM_PUS": range(1000), "DATA_DEPTH": range(1000)}}, "limit is 100,000"),
        ({"pareto": ["cycles", "power"]}, "'power'"),
        ({"target": "gpu"}, "genesys and tabla"),
        ({"graph": recommender()}, "'k' needs a value"),
        ({"graph": [regression(), regression()]}, "two models are named"),
    ],
)
def test_mistakes_are_refused_before_any_work(options, words):
    with pytest.raises(pm.PmlangError, match=words):
        sweep(**options)
    assert not Path("out.csv").exists()
