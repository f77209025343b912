"""Hyperparameter search."""

import base64
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from helpers import counting_steps, interrupted_after

import qresearch as qr
from qresearch.runs import scoring


@pytest.fixture
def fixed(quick):
    return {name: value for name, value in quick.items() if name != "lr"} | {"epochs": 1.2, "select_by": "loss"}


@pytest.mark.slow
def test_poor_trials_stop_early_and_the_winner_is_a_named_config(fixed, monkeypatch):
    def noting(self, name, predictor):
        scored.update(self.spec.data.splits.reported)
        return original(self, name, predictor)

    scored, original = set(), scoring.Measurer.measure
    monkeypatch.setattr(scoring.Measurer, "measure", noting)
    Path("settings.ini").write_text("# Mine.\n[quick]\nlimit = 500\n")
    search = qr.search(
        **fixed, space={"lr": (1e-6, 1e-2, "log"), "schedule": ["linear", "cosine"]}, trials=8, name="best"
    )
    table = search.table
    assert scored == {"selection"} and len(table) == 8 and "stopped" in set(table.state)
    assert search.best["lr"] == table.lr[table.query("state == 'finished'").score.idxmin()]
    assert Path("settings.ini").read_text().startswith("# Mine.\n[quick]\nlimit = 500\n\n[best]\n")
    again = qr.run(config="best", selection_only=True).result
    assert again["variants"]["dense"]["metrics"]["loss"] == table.query("state == 'finished'").score.min()
    assert "stopped at" in (search.path / "report.html").read_text() and not list(search.path.glob("trials/*"))


def test_the_report_admits_a_tie_and_marks_a_narrow_range(fixed):
    search = qr.search(**fixed | {"select_by": "accuracy"}, max_steps=1, space="lr=2e-9..8e-9:log", trials=2)
    page = BeautifulSoup((search.path / "report.html").read_text(), "html.parser")
    drawn = base64.b64decode(page.img["src"].split(",")[1]).decode()
    assert "the first of 2 with that score" in page.p.text and ">4e-09<" in drawn


@pytest.mark.slow
def test_an_interrupted_search_resumes_to_the_same_trials_and_can_be_extended(fixed):
    whole = qr.search(**fixed, trials=3, out="whole", name="whole")
    qr.search(**fixed, trials=1, out="broken", name="broken")
    with interrupted_after(7):
        qr.search(**fixed, trials=3, out="broken", name="broken")
    with counting_steps() as steps:
        resumed = qr.search(**fixed, trials=3, out="broken", name="broken")
    assert steps[0] == 6 and Path("settings.ini").read_text().count("[broken]") == 1
    pd.testing.assert_frame_equal(*(each.table.drop(columns="seconds") for each in (whole, resumed)))
    assert "the run as given" in repr(qr.open_study("whole")) and whole.table.warmup[0] == 0.1
    with pytest.raises(qr.InputError, match="another config, data or space"):
        qr.search(**fixed, space="lr=1e-4,1e-3", out="whole")
    with pytest.raises(qr.InputError, match=r"has a section \[whole\] already"):
        qr.search(**fixed, out="third", name="whole")


@pytest.mark.parametrize("kind", ["qa", "clm", "kg"])
@pytest.mark.slow
def test_other_objectives_are_searched_by_their_own_metric(kind, questions, corpus, ring, toys):
    given = {
        "qa": questions,
        "clm": corpus | {"model": toys("llama", head="causal"), "objective": "clm"},
        "kg": ring | {"method": "lora"},
    }[kind]
    given = {name: value for name, value in given.items() if name != "lr"} | {"max_steps": 2, "limit": 16}
    search = qr.search(**given, space="lr=1e-3..1e-2", trials=2, evaluations=0)
    assert search.result["metric"] == {"qa": "f1", "clm": "perplexity", "kg": "mrr"}[kind]
    assert search.table.score[search.result["best"]] == (min if kind == "clm" else max)(search.table.score)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("lrr=1,2", "Did you mean 'lr'"),
        ("epochs=1..3", "both given and searched"),
        ("pruning=gradual,rgl", "mean 'rigl'"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(fixed, space, message):
    with pytest.raises(qr.InputError, match=message):
        qr.search(**fixed, space=space)
    assert not list(Path().iterdir())
