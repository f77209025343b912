"""What a run's report says, and that users' text stays text in it."""

import base64
import re
import shlex
import shutil
from unittest.mock import patch
from xml.etree import ElementTree

import pandas as pd
import pytest
import yaml
from bs4 import BeautifulSoup
from conftest import ROOT

import qresearch as qr
from qresearch.cli.main import main


def page_of(run):
    return BeautifulSoup(run.report().save().read_text(encoding="utf-8"), "html.parser")


def test_the_report_opens_with_the_measured_answer(dense):
    page, result = page_of(dense), dense.result
    assert f"scores {100 * result['variants']['dense']['metrics']['accuracy']:.1f} accuracy" in page.p.text
    rows = {row.td.text: [cell.text for cell in row("td")] for row in page.table.tbody("tr")}
    rivals = ["majority", "tfidf", "frozen"]
    assert list(rows) == ["dense", "bnb8", "nf4", "fp4", "int8", "int4", *rivals]
    assert rows["majority"][1].startswith("50.0")
    assert rows["dense"][1] == "100.0 (100.0 to 100.0)" and "An interval of zero width" in page.text
    assert rows["bnb8"][4] == f"{result['variants']['bnb8']['speedup']:.2f}×"
    assert [image["alt"].split(" against ")[1] for image in page("img")] == [
        "size (MB)",
        "throughput (rows/s)",
        "sparsity of the pruned layers (%)",
        "optimizer step",
        "optimizer step",
        "predicted label",
        "confidence (%)",
        "train rows",
        "length (tokens)",
    ]
    assert not page("script") and not re.search(r'(src|href)="(?!data:)', str(page))


@pytest.mark.parametrize(("kind", "opened"), [("run", qr.open_run), ("shrink", qr.open_study)])
def test_a_reports_commands_export_and_serve_the_model_that_it_names(kind, opened):
    shutil.copytree(ROOT / "tests/stored/format-2" / kind, "my models")
    commands = page_of(opened("my models")).pre
    named = qr.load(re.search(r"is in (.*?)\. ", commands.find_previous("p").text)[1])
    export, serve = (shlex.split(line)[1:] for line in commands.text.splitlines())
    assert main(export) == 0
    with patch("qresearch.cli.serve.run_server") as run_server:
        assert main([*serve, "--port", "0"]) == 0
    served = run_server.call_args.args[0]
    texts = ["good good", "the bad"]
    assert served.details(texts) == named.predict_details(texts)


def test_the_call_in_the_report_repeats_the_run(quick):
    run = qr.run(**quick, max_steps=1)
    assert eval(page_of(run)("pre")[-1].text.splitlines()[-1], {"qr": qr}) == run


def test_changed_answers_are_shown_and_users_text_stays_text(quick):
    frame = pd.read_csv(quick["task"]).replace({"positive": "<script>a</script>", "negative": "\x1b$x^$ & co"})
    frame["text"] = "<b>" + frame["text"]
    run = qr.run(**quick | {"task": frame, "epochs": 6}, sparsity=0.999, pruning="magnitude")
    changed, page = run.result["variants"]["sparse"]["changed"], page_of(run)
    before, after = run.predictions("dense"), run.predictions("sparse")
    assert changed["count"] == sum(a["prediction"] != b["prediction"] for a, b in zip(before, after, strict=True)) > 0
    assert changed["examples"][0]["texts"][0] in page.text and "<script>a</script>" in page.text
    assert not page("script") and [bold.text for bold in page("b")] == ["sparse"]
    drawn = [ElementTree.fromstring(base64.b64decode(image["src"].split(",")[1])) for image in page("img")]
    assert any("$x^$ & co" in "".join(figure.itertext()) for figure in drawn)


def test_a_run_and_each_variant_have_a_model_card_with_the_measured_numbers(dense):
    _, front, card = (dense.path / "int8/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front)["tags"] == ["qresearch", "classification"]
    assert f"| int8 | {100 * dense.result['variants']['int8']['metrics']['accuracy']:.1f} |" in card
    opening, _, rest = card.partition("## Scores")
    assert "negative, positive" in rest and "python predict.py" in opening and "python serve.py" in opening
    assert rest in (dense.path / "README.md").read_text()
