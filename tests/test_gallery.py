"""The published reports: they are what their results render, they fit the screen, and their commands run."""

import base64
import os
import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import create_autospec, patch
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup
from conftest import ROOT
from widths import BROWSER, width_faults

import qresearch as qr
from qresearch.cli.flags import parse_command
from qresearch.cli.main import main
from qresearch.config.files import read_json, write_json
from qresearch.report.page import Report, headline, join, table
from reports import make
from reports.tools.scoreboard_page import scoreboard_report, summary

PAGES = [make.FOLDER / f"{name}.html" for name in make.REPORTS]
SAMPLES = ROOT / "tests/stored/format-2"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def outline(svg):
    """A figure's elements and words. Its coordinates may differ in the last digit on another machine."""
    return str([(element.tag, (element.text or "").strip()) for element in ElementTree.fromstring(svg).iter()])


def comparable(name, text):
    if name.endswith(".svg"):
        return outline(text)
    return re.sub(r'base64,([^"]*)', lambda figure: outline(base64.b64decode(figure[1])), text)


def test_the_published_files_are_what_the_stored_results_render():
    rendered = make.rendered()
    committed = {file.name: file for file in make.FOLDER.iterdir() if file.suffix in (".html", ".svg")}
    assert set(committed) == set(rendered)
    for name, text in rendered.items():
        is_current = comparable(name, committed[name].read_text(encoding="utf-8")) == comparable(name, text)
        assert is_current, f"{name} is out of date. Run `make reports`."


def test_the_reports_and_their_results_are_small_and_self_contained_and_name_no_machine():
    for file in [*PAGES, *make.RESULTS.rglob("*.json")]:
        text = re.sub(r'base64,[^"]*', "", file.read_text(encoding="utf-8"))
        assert file.stat().st_size < 2e6 and not re.search(r'<script|(src|href)="(?!data:)', text), file
        assert not re.search(r"(?<![\w.])/(home|root|tmp|work|Users)/", text), file


def test_a_kept_run_has_no_path_and_only_the_texts_of_its_mistakes():
    run = qr.open_run(SAMPLES / "run")
    make.keep_run(run, Path("kept"))
    assert read_json(Path("kept/result.json"))["data"]["source"] == run.record.data.name
    with_texts = [row["row"] for row in read_json(Path("kept/predictions.json")) if "texts" in row]
    assert with_texts == [row["row"] for row in run.predictions() if row["prediction"] != row["label"]]


@pytest.fixture
def three_tasks():
    """A scoreboard whose winners are 2 and 8 times smaller, and whose last search has none."""
    result = read_json(make.SCOREBOARD)
    tasks = []
    for smaller in (2, 8, None):
        task = read_json(make.SCOREBOARD)["tasks"][0]
        study = task["studies"]["size"]
        if smaller:
            study["baseline"]["ship_bytes"] = smaller * study["winner"]["ship_bytes"]
            study["winner"]["misses"] = []
        else:
            study["winner"] = None
        tasks.append(task)
    return result | {"tasks": tasks}


def test_the_scoreboard_leads_with_the_median_and_the_worst_case(three_tasks):
    assert summary(three_tasks)["size"]["met_on_test"] == 2
    answer = scoreboard_report(three_tasks, Path())["answer"]
    assert "2.00× smaller than its baseline at the median, and 1.00× at worst" in answer


def test_a_winner_that_missed_the_budget_adds_nothing_to_the_headline(three_tasks):
    three_tasks["tasks"][1]["studies"]["size"]["winner"]["misses"] = ["max_drop"]
    assert summary(three_tasks)["size"]["smaller"] == {"median": 1.5, "worst": 1}


def test_a_model_that_wins_both_searches_has_one_speed_on_the_scoreboard(three_tasks):
    task = three_tasks["tasks"][0]
    write_json(Path("size.json"), task["studies"]["size"])
    timed_again = task["studies"]["speed"] = read_json(Path("size.json"))
    for model in [timed_again["winner"], *timed_again["models"]]:
        model["speedup"] = 7777
    page = scoreboard_report(three_tasks | {"tasks": [task]}, Path()).html()
    assert "our smallest and fastest" in page and "7,777" not in page


def test_the_published_reports_and_those_of_the_samples_fit_a_phone_and_a_laptop():
    if not BROWSER:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    samples = [qr.open_study(SAMPLES / kind).report().save(f"{kind}.html") for kind in ("sweep", "search", "shrink")]
    samples.append(qr.open_run(SAMPLES / "run").report().save("run.html"))
    wide = join([headline("Too wide for a phone."), table(range(12), [["1,000.0"] * 12])])
    control = Report("Control", {"answer": wide}, Path("control.html")).save()
    plain = Path("plain.html")
    plain.write_text(
        '<!doctype html><img src="gone.png"><div style="width: 500px">Wide</div>'
        '<table style="display: block; overflow-x: auto">'
        f"<tr>{'<td>1,000.0</td>' * 12}</tr></table>"
    )
    faults = width_faults([control, plain, make.FOLDER / "index.html", *PAGES, *samples])
    (too_wide,) = faults.pop(control)
    assert re.fullmatch("at 360 px the table .* px too wide", too_wide)
    noticed = " ".join(faults.pop(plain))
    assert all(words in noticed for words in ("the page is", "not drawn", "loses its first", "does not show"))
    assert {page: listed for page, listed in faults.items() if listed} == {}


def code_blocks(page):
    return [block.text for block in BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")("pre")]


def stand_in(folder, flags):
    """Put a stored sample where a report has a model. The published models themselves are too large to keep."""
    if folder.exists():
        return
    if "--variant" in flags:
        shutil.copytree(SAMPLES / "run", folder)
        shutil.copytree(SAMPLES / "toy", folder.parent / "toy")  # The base of its adapter.
    elif folder.name.startswith("shrink-"):
        shutil.copytree(SAMPLES / "shrink", folder)
    else:
        shutil.copytree(SAMPLES / "run/int8", folder)


@each_page
def test_a_reports_commands_run(page):
    lines = [line for block in code_blocks(page) for line in block.splitlines() if line.startswith("qresearch ")]
    assert lines or page.stem == "outliers", "A report says what to type."
    for line in lines:
        _, command, *arguments = shlex.split(line)
        if command == "export":
            stand_in(Path(arguments[0]), arguments)
            shutil.rmtree(arguments[1], ignore_errors=True)
            assert main([command, *arguments]) == 0, line
        elif command == "serve":
            with patch("qresearch.cli.serve.run_server") as run_server:
                assert main([command, *arguments, "--port", "0"]) == 0, line
            assert len(run_server.call_args.args[0].details(["the good good"])) == 1
        else:  # It would train.
            assert parse_command([command, *arguments])[0] == command


@each_page
def test_a_report_ends_with_a_call_that_has_todays_parameters(page):
    functions = {name: create_autospec(getattr(qr, name)) for name in ("run", "shrink", "outliers")}
    with patch.multiple(qr, **functions), patch("reports.tools.scoreboard.scoreboard") as scoreboard:
        exec(code_blocks(page)[-1], {})
    assert any(function.called for function in [*functions.values(), scoreboard])
