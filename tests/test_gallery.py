"""The reports that are committed, as files and in a real browser."""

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

PAGES = sorted((ROOT / "reports").glob("*.html"))
MEASURE = """<pre id="seen"></pre><script>onload = () => seen.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    drawn: [...page.images].map(image => image.naturalWidth > 0 && image.clientWidth > 280),
    text: page.body.innerText.length,
  })))</script>"""


def test_the_index_lists_every_report_and_is_current():
    make = runpy.run_path(str(ROOT / "reports/make.py"))
    assert {page.stem for page in PAGES} == {*make["REPORTS"], "index"}
    assert make["index"]().save("index.html").read_text() == (ROOT / "reports/index.html").read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "index"], ids=lambda page: page.stem)
def test_a_report_is_small_and_self_contained_and_names_no_machine(page):
    text = page.read_text(encoding="utf-8")
    assert page.stat().st_size < 2e6 and not re.search(r'<script|(src|href)="(?!data:)', text)
    assert not re.search(r"(?<![\w.])/(home|root|tmp|Users)/", BeautifulSoup(text, "html.parser").get_text(" "))


def test_at_a_phones_width_no_report_overflows_and_every_figure_is_drawn(dense):
    if not (browser := next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    too_wide = '<div style="width: 500px">The check must notice this one.</div>'
    pages = {page.name: page.read_text(encoding="utf-8") for page in [*PAGES, dense.report().save("fresh.html")]}
    frames = "".join(f'<iframe width="360" srcdoc="{escape(page)}"></iframe>' for page in [too_wide, *pages.values()])
    Path("phone.html").write_text(f'<meta charset="utf-8">{frames}{MEASURE}', encoding="utf-8")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-sync --user-data-dir=profile --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    shown = subprocess.run(
        [browser, *flags.split(), Path("phone.html").resolve().as_uri()], capture_output=True, text=True, timeout=120
    )
    control, *seen = json.loads(re.search(r'<pre id="seen">(.*?)</pre>', shown.stdout)[1])
    assert control["overflow"] > 0 and sum(len(found["drawn"]) for found in seen) > len(seen)
    for name, found in zip(pages, seen, strict=True):
        assert found["overflow"] == 0 and all(found["drawn"]) and found["text"] > 500, (name, found)
