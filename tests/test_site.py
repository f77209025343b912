"""The site's own code. `make test-site` builds the whole site, and checks its links and its widths."""

import json
import re
import runpy
from pathlib import Path

from conftest import ROOT

from reports import make


def prose_of(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        return text
    return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


def test_the_sites_pages_link_only_to_what_the_site_has(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "site")
    build = runpy.run_path(str(ROOT / "site/build.py"))
    pages = [ROOT / path for path in ("README.md", *build["manual_pages"](), *build["TUTORIALS"])]
    pages += [path for where in build["CHAPTERS"].values() for path in build["chapter"](*where)]
    others = [ROOT / "LICENSE", make.FOLDER / "shrink.svg", *(make.FOLDER / f"{name}.html" for name in make.REPORTS)]
    on_the_site = {path.resolve() for path in (*pages, *others)}
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)#\s]+)", prose_of(page))]
    assert [(page.name, link) for page, link in links if (page.parent / link).resolve() not in on_the_site] == []


def test_the_tour_shows_the_output_of_every_cell():
    cells = json.loads((ROOT / "nbs/index.ipynb").read_text(encoding="utf-8"))["cells"]
    assert [cell["source"] for cell in cells if cell["cell_type"] == "code" and not cell["outputs"]] == []


def test_the_check_of_the_site_finds_each_kind_of_break():
    Path("b.html").write_text('<h2 id="here"></h2><span class="math">x^</span><script src="//example.org/a.js">')
    links = ("b.html#here", "https://example.org/", "b.html#gone", "c.html")
    Path("a.html").write_text("".join(f'<a href="{link}"></a>' for link in links) + '<img src="d.png">')
    faults = [line.split(": ")[1] for line in runpy.run_path(str(ROOT / "site/check_links.py"))["broken"](Path())]
    assert faults == [
        "the formula x^ was not drawn",
        "it waits for //example.org/a.js",
        "b.html#gone",
        "c.html",
        "d.png",
    ]


def test_the_sites_search_covers_the_reports_and_a_table_above_the_first_heading():
    Path("reports").mkdir()
    Path("reports/a.html").write_text('<div class="qresearch"><h1>RTE</h1><td>int8</td><td>66.1</td></div>')
    Path("b.html").write_text('<main><table><td>max_bytes</td></table><section class="level2">Later</section></main>')
    Path("search.json").write_text(json.dumps([{"href": "b.html#later", "title": "B", "text": "Later"}]))
    runpy.run_path(str(ROOT / "site/search_index.py"))["complete_index"](Path())
    texts = {entry["href"]: entry["text"] for entry in json.loads(Path("search.json").read_text())}
    assert texts == {"b.html#later": "Later", "b.html": "max_bytes", "reports/a.html": "RTE int8 66.1"}
