"""The reports that are committed, and those of the stored samples, as files and in a real browser."""

import json
import os
import re
import runpy
import shutil
import subprocess
from html import escape
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from conftest import ROOT

import qresearch as qr
from qresearch.report.page import Html, Report, headline, table

PAGES = sorted((ROOT / "reports").glob("*.html"))
PHONE, LAPTOP = 360, 1280
MEASURE = """<pre id="seen"></pre><script>
function measured(box) {
  const first = box.querySelector("td"), left = first.getBoundingClientRect().left;
  box.scrollLeft = box.scrollWidth;
  return {
    header: box.querySelector("tr").innerText,
    is_headline: box.matches(".verdict + *"),
    scrolls: box.scrollWidth > box.clientWidth,
    keeps_first_column: Math.abs(first.getBoundingClientRect().left - left) < 1,
    first_column_share: first.offsetWidth / box.clientWidth,
    has_shadow: getComputedStyle(box).backgroundImage.includes("gradient"),
  };
}
onload = () => seen.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    page.querySelectorAll("details").forEach(folded => folded.open = true);
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      drawn: [...page.images].map(image => image.naturalWidth > 0 && image.clientWidth > 280),
      text: page.body.innerText.length,
      tables: [...page.querySelectorAll(".scroll:has(td)")].map(measured),
    };
  }))</script>"""


def test_the_index_lists_every_report_and_is_current():
    make = runpy.run_path(str(ROOT / "reports/make.py"))
    assert {page.stem for page in PAGES} == {*make["REPORTS"], "index"}
    assert make["index"]().save("index.html").read_text() == (ROOT / "reports/index.html").read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "index"], ids=lambda page: page.stem)
def test_a_report_is_small_and_self_contained_and_names_no_machine(page):
    text = page.read_text(encoding="utf-8")
    assert page.stat().st_size < 2e6 and not re.search(r'<script|(src|href)="(?!data:)', text)
    assert not re.search(r"(?<![\w.])/(home|root|tmp|Users)/", BeautifulSoup(text, "html.parser").get_text(" "))


def in_chromium(pages, width):
    """What `MEASURE` sees of each page, by its name."""
    browser = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
    if not browser:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    frames = "".join(f'<iframe width="{width}" srcdoc="{escape(page)}"></iframe>' for page in pages.values())
    Path("frames.html").write_text(f'<meta charset="utf-8">{frames}{MEASURE}', encoding="utf-8")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-sync --hide-scrollbars --user-data-dir=profile --dump-dom"
    if os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [browser, *flags.split(), Path("frames.html").resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return dict(zip(pages, json.loads(re.search(r'<pre id="seen">(.*?)</pre>', shown.stdout)[1]), strict=True))


def test_at_a_phones_width_no_report_overflows_and_every_figure_is_drawn():
    too_wide = '<div style="width: 500px">The check must notice this one.</div>'
    seen = in_chromium({"control": too_wide} | {page.name: page.read_text(encoding="utf-8") for page in PAGES}, PHONE)
    assert seen.pop("control")["overflow"] > 0 and sum(len(page["drawn"]) for page in seen.values()) > len(seen)
    for name, page in seen.items():
        assert page["overflow"] == 0 and all(page["drawn"]) and page["text"] > 500, (name, page)


@pytest.fixture(scope="module")
def samples():
    """Each kind of report, rendered from the stored samples; and a control, whose table fits no screen."""
    stored = ROOT / "tests/stored/format-2"
    reports = {kind: qr.open_study(stored / kind).report() for kind in ("sweep", "search", "shrink")}
    reports["run"] = qr.open_run(stored / "run").report()
    too_wide = table(range(40), [["1,000.0"] * 40])
    reports["control"] = Report("Control", {"answer": Html(headline("Too wide.") + too_wide)}, Path())
    return reports


@pytest.mark.parametrize("width", [PHONE, LAPTOP])
def test_tables_fit_a_laptop_and_on_a_phone_only_those_below_the_headline_scroll(samples, width):
    pages = {name: report.save(f"{name}.html").read_text(encoding="utf-8") for name, report in samples.items()}
    seen = in_chromium(pages, width)
    (control,) = seen.pop("control")["tables"]
    assert control["scrolls"] and control["is_headline"] and control["keeps_first_column"]
    for name, page in seen.items():
        assert page["overflow"] == 0 and all(page["drawn"]) and page["tables"], name
        for wide in (each for each in page["tables"] if each["scrolls"]):
            assert width == PHONE and not wide["is_headline"], (name, wide)
            assert wide["keeps_first_column"] and wide["first_column_share"] < 0.5 and wide["has_shadow"], (name, wide)
