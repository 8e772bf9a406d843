"""The parts that report pages are made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from pmlang.api.pictures.charts import CHART_STYLE
from pmlang.api.pictures.markup import Markup, tag

_STYLE = """
body { margin: 0 auto; padding: 32px 24px 48px; max-width: 1000px; background: var(--paper);
  color: var(--ink); font: 14px/1.5 Inter, system-ui, sans-serif }
h1 { font-size: 26px; letter-spacing: -.02em; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 17px; margin: 36px 0 2px }
h3 { font-size: 13px; margin: 16px 0 4px; overflow-wrap: anywhere }
p { color: var(--faint); margin: 0 0 12px }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 10px; margin: 20px 0 0 }
dl div { background: var(--wash); border-radius: 8px; padding: 10px 14px }
dt { color: var(--faint); font-size: 12px }
dd { margin: 0; font-size: 22px; font-weight: 600; letter-spacing: -.02em }
section { overflow-x: auto }
section > svg, table { display: block; width: 100%; min-width: 720px }
table { display: table; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th { color: var(--faint); font-size: 12px; font-weight: 500; border-bottom: 1px solid var(--rule) }
th, td { padding: 2px 7px; text-align: right; white-space: nowrap }
tbody tr:hover { background: var(--wash) }
.words { text-align: left }
.wrapped { display: block; width: 200px; white-space: normal; overflow-wrap: anywhere; line-height: 1.2 }
.faint { color: var(--faint) }
td:has(.bar) { width: 100%; min-width: 140px }
.bar { display: flex; position: relative; height: 12px }
.strip { display: grid; grid-auto-flow: column; grid-auto-columns: 1fr; gap: min(6px, .4%) }
.bar b { position: absolute; top: -2px; bottom: -2px; border-left: 2px solid var(--ink); margin-left: -1px }
.legend span { margin-right: 16px; font-size: 12px; white-space: nowrap }
.legend i { display: inline-block; width: 10px; height: 10px; margin: 0 6px -1px 0; border-radius: 2px }
.legend i.ink { width: 2px; height: 13px; margin-bottom: -2px }
i { print-color-adjust: exact }
""" + "".join(
    f"i.{name} {{ background: var(--{name}) }}\n"
    for name in ("ink", "blue", "amber", "green", "violet", "grey")
)
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def page(title: str, subtitle: str, headlines: Mapping[str, str], sections: Iterable[Markup]) -> str:
    tiles = tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in headlines.items()))
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(CHART_STYLE + _STYLE)))
    body = tag("body", tag("h1", title), tag("p", subtitle), tiles, sections)
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def section(title: str, explanation: str, *contents: Markup) -> Markup:
    return tag("section", tag("h2", title), tag("p", explanation), contents)


def legend(colours: Mapping[str, str]) -> Markup:
    return tag(
        "p", (tag("span", tag("i", kind=colour), name) for name, colour in colours.items()), kind="legend"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str | int]], words: range = range(1)) -> Markup:
    """The columns in `words` are aligned left."""

    def row(name: str, cells: Sequence[str | int]) -> Markup:
        texts = [cell if isinstance(cell, str) else f"{cell:,}" for cell in cells]
        return tag("tr", (tag(name, text, kind="words" * (at in words)) for at, text in enumerate(texts)))

    return tag("table", tag("thead", row("th", header)), tag("tbody", (row("td", cells) for cells in rows)))


def bar(lengths: Mapping[str, float], longest: float, mark: float | None = None) -> Markup:
    """Stacked lengths, by colour."""

    def percent(length: float) -> str:
        return f"{100 * length / (longest or 1):.2f}%"

    pieces = [tag("i", kind=colour, style=f"width:{percent(length)}") for colour, length in lengths.items()]
    return tag("div", pieces, [tag("b", style=f"left:{percent(mark)}")] if mark else [], kind="bar")
