"""No study takes another's place unasked, and `overwrite=True` deletes only what a study wrote."""

import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from helpers import counting_steps

import qresearch as qr
from qresearch.cli.main import main
from qresearch.studies.shrink.candidates import candidates_for
from reports.tools.pruning import compare_pruning

pytestmark = pytest.mark.slow

KINDS = ["sweep", "shrink", "search"]


@pytest.fixture(autouse=True)
def two_files(reviews):
    """a/reviews.csv and b/reviews.csv, with other rows."""
    rows = pd.read_csv(reviews)
    for folder, part in {"a": rows[:100], "b": rows[100:]}.items():
        Path(folder).mkdir()
        part.to_csv(f"{folder}/reviews.csv", index=False)
    with patch("qresearch.studies.shrink.candidates_for", lambda *given: candidates_for(*given)[:1]):
        yield


@pytest.fixture
def study(toys):
    """Makes a small study of a kind."""
    own = {
        "sweep": {"quantize": [], "sparsity_curve": []},
        "shrink": {"max_bytes": 1e9, "calibration_rows": 8},
        "search": {"trials": 1, "space": "lr=1e-3,2e-3"},
    }

    def make(kind, task="a/reviews.csv", **more):
        return getattr(qr, kind)(task, **{"model": toys(), "max_steps": 2, "precision": "fp32"} | own[kind] | more)

    return make


def edit_rows():
    pd.read_csv("a/reviews.csv")[2:].to_csv("a/reviews.csv", index=False)


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_one_name_get_a_study_each(study, kind):
    first, second = study(kind), study(kind, "b/reviews.csv")
    assert first.path != second.path and qr.open_study(first).result == first.result
    with counting_steps() as steps:
        assert study(kind, Path("a/reviews.csv").resolve()).path == first.path
        assert study(kind, "b/reviews.csv").path == second.path
    assert not steps
    with pytest.raises(qr.InputError, match="give overwrite=True"):
        study(kind, "b/reviews.csv", out=first.path)


@pytest.mark.parametrize("kind", KINDS)
def test_the_advice_after_an_edit_works_and_spares_the_users_files(study, kind, toys):
    first = study(kind, out="study")
    own_run = qr.run("a/reviews.csv", model=toys(), max_steps=1, quantize=[], out="study/mine-0123abcd")
    notes = [Path("study/notes.md"), Path("study/trainings/notes.md"), Path("study/trials/notes.md")]
    for file in notes:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    edit_rows()
    with pytest.raises(qr.InputError, match="give overwrite=True"):
        study(kind, out="study")
    with pytest.raises(qr.InputError, match="Did you mean"):
        study(kind, out="study", overwrite=True, sead=1)
    assert qr.open_study("study").result == first.result
    with counting_steps() as steps:
        second = study(kind, out="study", overwrite=True)
    assert len(steps) == 2 and second.result != first.result and "overwrite" not in second.result["call"]
    assert all(file.read_text() == "mine" for file in notes) and qr.load(own_run).predict(["good"])


def test_overwriting_spares_the_usual_runs_and_what_the_study_needs(study, toys):
    own_run = qr.run("b/reviews.csv", model=toys(), max_steps=1, quantize=[])
    first = study("sweep", out="runs")
    with pytest.raises(qr.InputError, match="which this study needs"):
        study("sweep", out="runs", model=first.runs[0].path, overwrite=True)
    with counting_steps() as steps:
        study("sweep", out="runs", overwrite=True)
    assert len(steps) == 2 and qr.open_run(own_run) == own_run


def test_another_budget_keeps_the_earlier_winner(study, caplog):
    first = study("shrink")
    winner = Path(first.best).resolve()
    second = study("shrink", max_bytes=1)
    assert second.path == first.path == Path(second) and second.best is None
    assert Path(qr.open_study(first).best).resolve() == winner and f"kept in {os.fspath(first)}" in caplog.text
    for text in (repr(first), first.report().save().read_text()):
        assert f"qresearch export {os.fspath(first)} OUT" in text
    study("shrink", max_bytes=1, overwrite=True)
    assert not (first.path / "earlier").exists()
    with pytest.raises(qr.InputError, match="no longer holds"):
        os.fspath(first)


def test_other_axes_keep_the_earlier_table(study):
    first = study("sweep")
    study("sweep", seed=[0, 1])
    study("sweep", seed=[0, 1])
    (earlier,) = first.path.glob("earlier/*")
    shutil.move(first.path, "moved")
    kept = qr.open_study(Path("moved/earlier", earlier.name))
    assert kept.summary.equals(first.summary) and len(kept.runs) == 1 and (kept.path / "summary.csv").is_file()


def test_the_command_says_how_to_ship_the_winner(toys, caplog, capsys):
    flags = ["shrink", "--task", "a/reviews.csv", "--model", toys(), "--max_steps", "2", "--max_bytes", "1e9"]
    for more in ([], [], ["--overwrite"]):
        caplog.clear()
        with caplog.at_level("INFO", "qresearch"):
            assert main([*flags, "--calibration_rows", "8", *more]) == 0
        assert capsys.readouterr().out == "runs/shrink-reviews/report.html\n"
        winner = os.fspath(qr.open_study("runs/shrink-reviews").best)
        assert f"is in {winner}" in caplog.text and "qresearch export runs/shrink-reviews OUT" in caplog.text


def test_an_analysis_takes_the_advice_too_and_keeps_earlier_results(toys):
    call = {"tasks": "a/reviews.csv", "model": toys(), "methods": "magnitude", "sparsities": 0.5, "limit": 16}
    compare_pruning(**call).save()
    edit_rows()
    with pytest.raises(qr.InputError, match="give overwrite=True"):
        compare_pruning(**call)
    compare_pruning(**call | {"sparsities": 0.6}, overwrite=True)
    assert sorted(file.name for file in Path("runs/sparsity").glob("earlier/*/*")) == ["sparsity.html", "sparsity.json"]


def test_a_damaged_winner_is_not_listed_as_finished_and_is_made_again(study):
    weights = Path(study("shrink").best, "model.onnx")
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    assert qr.list_runs().set_index("path").status[str(weights.parents[1])] == "incomplete"
    assert qr.load(study("shrink").best).predict(["good"]) and set(qr.list_runs().status) == {"finished"}
