"""The README and docs/, as files."""

import json
import re
import runpy
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        assert (target := page.parent / (file or page.name)).exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_link_in_a_notebook_leads_to_a_file():
    links = [
        (file, link)
        for file in (ROOT / "nbs").rglob("*.ipynb")
        for cell in json.loads(file.read_text(encoding="utf-8"))["cells"]
        if cell["cell_type"] == "markdown" and ".ipynb_checkpoints" not in file.parts
        for link in re.findall(r"\]\((?!https?:)([^)#\s]+)", "".join(cell["source"]))
    ]
    assert links and [(file.name, link) for file, link in links if not (file.parent / link).exists()] == []


def test_the_check_of_the_site_finds_each_kind_of_break():
    Path("b.html").write_text('<h2 id="here"></h2><span class="math">x^</span><script src="//example.org/a.js">')
    links = ("b.html#here", "https://example.org/", "b.html#gone", "c.html")
    Path("a.html").write_text("".join(f'<a href="{link}"></a>' for link in links) + '<img src="d.png">')
    found = [line.split(": ")[1] for line in runpy.run_path(str(ROOT / "site/check_links.py"))["broken"](Path())]
    assert found == [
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


def numbers(text):
    return re.findall(r"(?<![\w.-])\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", text))


def unsupported(claim):
    """The numbers of `claim` that are no rounding of one in the reports' answers, or the tables, that it links."""
    sources = []
    for file in re.findall(r"\]\(([^)#]+)", claim):
        text = (ROOT / file).read_text(encoding="utf-8")
        if file.endswith(".html"):
            verdicts = BeautifulSoup(text, "html.parser")(class_="verdict")
            sources += [part.get_text(" ") for verdict in verdicts for part in (verdict, verdict.find_next("table"))]
        else:
            sources += [line for line in text.splitlines() if line.startswith("|")]
    measured = [float(number) for number in numbers(" ".join(sources))]
    return [
        number
        for number in numbers(re.sub(r"\]\([^)]*\)", "", claim))
        if float(number) not in {round(value, len(number.partition(".")[2])) for value in measured}
    ]


def test_the_readmes_figures_are_those_of_the_reports():
    section = PAGES[0].read_text(encoding="utf-8").partition("## Figures")[2].partition("\n## ")[0]
    claims = section.split("\n- ")[1:]
    assert len(claims) > 4 and [unsupported(claim) for claim in claims] == [[]] * len(claims)
    assert unsupported("12.1 or 464 times smaller ([report](reports/shrink.html))") == ["464"]
