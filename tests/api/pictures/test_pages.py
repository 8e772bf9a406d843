import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pmlang as pm
from pmlang.api.pictures.charts import Axis, busy_shares
from pmlang.backends import genesys, tabla
from tests.learners import regression

HOSTILE = '</title><script>alert("&")</script><img src=x>'


def body(page):
    return ElementTree.fromstring(page[page.index("<body") : page.rindex("</html>")])


def section(page, title):
    return next(each for each in body(page).iter("section") if each.findtext("h2") == title)


@pytest.fixture(scope="module")
def lenet():
    return genesys.compile_graph(pm.models.lenet()).simulate()


def test_bars_are_the_layers_cycles_and_marks_their_bounds(lenet):
    rows = section(pm.report_page(lenet), "Cycles per layer").findall(".//tbody/tr")
    longest = max(layer.cycles for layer in lenet.layers)
    for row, layer in zip(rows, lenet.layers, strict=True):
        shares = [float(re.search(r"[\d.]+", each.get("style"))[0]) / 100 for each in row.find(".//div")]
        expected = [layer.cycles - layer.stalls, layer.stalls] + [layer.lower_bound] * bool(layer.lower_bound)
        assert shares == pytest.approx(np.array(expected) / longest, abs=1e-4)
        assert f"{layer.cycles:,}" in row.itertext()


def test_the_timeline_has_every_span(lenet):
    tips = [each.text for each in section(pm.report_page(lenet), "Timeline").iter("title")]
    for layer in lenet.layers:
        for stage, spans in layer.timeline().items():
            assert {f"{stage}: {end - start:,} cycles from {start:,}" for start, end in spans} <= set(tips)


def test_layers_lie_under_the_roof(lenet):
    chart = section(pm.report_page(lenet), "Roofline")
    roof = np.array([each.split(",") for each in chart.find(".//polyline").get("points").split()], float)
    dots = np.array([(each.get("cx"), each.get("cy")) for each in chart.iter("circle")], float)
    assert len(dots) == sum(layer.macs > 0 for layer in lenet.layers)
    assert (dots[:, 1] >= np.interp(dots[:, 0], *roof.T)).all()


def test_the_page_stays_small_however_many_tiles_there_are():
    run = genesys.compile_graph(pm.models.lenet(), genesys.DEFAULT_CONFIG | {"IBUF_DEPTH": 2}).simulate()
    assert sum(len(layer.timeline()["compute"]) for layer in run.layers) > 1000
    assert len(pm.report_page(run)) < 150_000


@pytest.mark.parametrize("backend", [genesys, tabla])
@pytest.mark.parametrize("computes", [True, False])
def test_a_page_needs_nothing_else_and_names_stay_text(backend, computes, tmp_path):
    with pm.Node(name=HOSTILE) as graph:
        x, y = pm.input("x", shape=(2, 8)), pm.output("y")
        pm.matmul(x, pm.state("w", np.ones((8, 8), np.float32)), y, name=HOSTILE) if computes else y.write(x)
    run = backend.compile_graph(graph).simulate()
    page = pm.report_page(run, tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text("utf-8") == page and not re.search(
        "<script|<img|<link|url\\(|http:", page
    )
    assert body(page).findtext("h1").startswith(HOSTILE) and body(page).findtext(".//dd") == f"{run.cycles:,}"


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 10)), max_size=20))
def test_busy_shares_match_counting_each_cycle(spans):
    spans = np.array(spans, int).reshape(-1, 2).cumsum(axis=1)
    counts = np.array([sum(start <= cycle < end for start, end in spans) for cycle in range(60)])
    np.testing.assert_allclose(busy_shares(spans, np.arange(0.0, 61, 5)), counts.reshape(-1, 5).mean(axis=1))


@given(st.lists(st.integers(0, 10**13), min_size=1, max_size=4), st.sampled_from([2, 10]))
def test_an_axis_holds_its_values_and_has_a_few_ticks(values, base):
    axis = Axis.around("", values, base=base)
    assert all(0 <= axis.share(value) <= 1 for value in values) and 1 <= len(axis.ticks()) <= 13


PROBE = """<iframe src="page.html" width=1100 height=900 onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  const sticksOut = text => {
    const [a, b] = [text, text.ownerSVGElement].map(each => each.getBoundingClientRect());
    return a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
  };
  document.title = JSON.stringify({
    scrolls: all('html, section').some(each => each.scrollWidth > each.clientWidth),
    cut: all('svg text').filter(sticksOut).map(each => each.textContent),
    charts: all('svg').filter(each => each.clientHeight > 100).length,
    bar: Math.max(...all('.bar i').map(each => each.offsetWidth)),
    paper: getComputedStyle(page.body).backgroundColor,
    fetched: this.contentWindow.performance.getEntriesByType('resource').length,
  })"></iframe>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
@pytest.mark.parametrize(("model", "is_dark"), [("lenet", True), ("resnet50", False), ("tabla", False)])
def test_chromium_lays_the_page_out(model, is_dark, tmp_path):
    if model == "tabla":
        program = tabla.compile_graph(regression(), shapes={"m": 500})
    else:
        program = genesys.compile_graph(pm.models.BUILT_IN[model]())
    pm.report_page(program.simulate(), tmp_path / "page.html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += f" blink-settings=preferredColorScheme={int(not is_dark)}"
    command = [
        "chromium",
        *(f"--{each}" for each in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    dom = subprocess.check_output([*command, (tmp_path / "probe.html").as_uri()], text=True, timeout=120)
    seen = json.loads(html.unescape(re.search("<title>(.*)</title>", dom)[1]))
    assert (seen["scrolls"], seen["cut"], seen["fetched"]) == (False, [], 0)
    assert seen["charts"] >= 2 and seen["bar"] > 150 and (seen["paper"] != "rgb(255, 255, 255)") == is_dark
