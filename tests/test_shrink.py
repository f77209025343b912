"""`shrink`: what it chooses, on which rows, and what it says when the budget is not met."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import counting_steps

import qresearch as qr
from qresearch.config.files import weight_files
from qresearch.studies.shrink.budget import Budget


@pytest.fixture(scope="module", autouse=True)
def short_ladder():
    with patch.multiple(
        "qresearch.studies.shrink.candidates", STUDENTS=("embbert-nano",), SPARSITIES=(0.5,), _STUDENT_ROWS=300
    ):
        yield


@pytest.fixture(scope="module")
def call(quick, tmp_path_factory):
    given = {name: value for name, value in quick.items() if name not in ("quantize", "sparsity_curve")}
    return given | {"max_steps": 50, "calibration_rows": 32, "out": tmp_path_factory.mktemp("runs") / "shrink"}


@pytest.fixture(scope="module")
def small(call):
    return qr.shrink(**call, max_drop=30)


def page(shrunk):
    return (shrunk.path / "report.html").read_text()


def test_the_winner_is_the_smallest_that_meets_the_budget_and_its_file_has_its_numbers(small, call):
    table, test = small.table, qr.load_task(call["task"]).splits["test"]
    assert small.met and small.best.bytes == table[table.meets_budget].bytes.min() < small.baseline.bytes / 2
    assert {"quantized", "trimmed", "structured 50%"} <= set(table.candidate) and small.front.on_front.all()
    for choice in (small.best, small.baseline):
        model = qr.load(choice.path, choice.variant)
        right = [
            model.labels[label] == said
            for label, said in zip(test["label"], model.predict(list(test["text"])), strict=True)
        ]
        assert (sum(right) / len(right), model.weight_bytes()) == (choice.score, choice.bytes)
    assert "is met" in page(small) and qr.open_study(small.path).best == small.best


def test_only_the_baseline_and_the_winner_meet_the_reported_rows(small):
    results = {file.parent: json.loads(file.read_text()) for file in small.path.glob("*/result.json")}
    reported = {path for path, result in results.items() if result["data"]["reported_on"] != "selection"}
    assert reported == {small.baseline.path, small.best.path} and len(results) > 4


def test_its_config_remakes_the_file(small):
    remade, best = qr.run(**small.config), small.best
    assert remade.path != best.path
    assert [file.read_bytes() for file in weight_files(remade.path / best.variant)] == [
        file.read_bytes() for file in weight_files(best.path / best.variant)
    ]


def test_a_candidate_that_cannot_win_is_not_trained_unless_the_budget_allows_it(small, call):
    outcomes = {each["name"]: each["outcome"] for each in small.result["tried"]}
    assert outcomes["embbert-nano"] == "skipped: too large to win"
    fast = qr.shrink(**call, min_speedup=1e6)
    assert "embbert-nano" in set(fast.table.candidate)
    assert fast.best is None and fast.config is None and not fast.met and "Nothing met the budget" in page(fast)


def test_a_winner_that_misses_on_the_reported_rows_is_said_to(small, call):
    def stricter_at_the_end(self, model, margin=None):
        return misses(replace(self, max_drop=-50) if margin == 0 else self, model, margin)

    misses = Budget.misses
    with patch.object(Budget, "misses", stricter_at_the_end), counting_steps() as steps:
        missed = qr.shrink(**call, max_drop=30)
    assert missed.best == small.best and not missed.met and not steps
    assert "but misses max_drop=30 on test" in page(missed)


def test_when_the_time_is_up_no_candidate_starts(small, call):
    hurried = qr.shrink(**call, max_bytes=1e6, minutes=1e-6)
    assert hurried.best is None and hurried.front.empty and "More minutes would try more" in page(hurried)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, "needs a budget"),
        ({"max_drop": -1}, "0 or more"),
        ({"max_drop": 1, "sparsity": 0.5}, "sets sparsity itself"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(call, more, message):
    with pytest.raises(qr.InputError, match=message):
        qr.shrink(**call | {"out": None}, **more)
    assert not Path("runs").exists()
