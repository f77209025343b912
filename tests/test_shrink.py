"""`shrink`: what it chooses, on which rows, and what it says when the budget is not met."""

import json
import logging
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from helpers import counting_steps, interrupted_after

import qresearch as qr
from qresearch.config.files import weight_files
from qresearch.results.scores import Metric
from qresearch.results.studies import TrialModel
from qresearch.runs import teachers
from qresearch.studies.shrink.budget import Budget
from qresearch.studies.shrink.candidates import candidates_for
from qresearch.training.trainer import RaggedTrainer
from reports.tools.resampling import holding_rates
from reports.tools.scoreboard import scoreboard

pytestmark = pytest.mark.slow

CANDIDATES = ("quantized", "trimmed", "static-conv 32", "embbert", "slim 2×8×16")


def only(*names):
    return patch(
        "qresearch.studies.shrink.candidates_for", lambda spec: [it for it in candidates_for(spec) if it.name in names]
    )


@pytest.fixture(scope="module", autouse=True)
def few_candidates():
    with only(*CANDIDATES), patch("qresearch.studies.shrink.standings._MAX_TRIALS", 2):
        yield


@pytest.fixture(scope="module")
def call(quick, tmp_path_factory):
    given = {name: value for name, value in quick.items() if name not in ("quantize", "sparsity_curve")}
    return given | {"max_steps": 50, "calibration_rows": 32, "out": tmp_path_factory.mktemp("runs") / "shrink"}


@pytest.fixture(scope="module")
def small(call):
    return qr.shrink(**call, max_drop=30)


@pytest.fixture
def again(small, call):
    """The call, with a copy of that search as its folder."""
    return call | {"out": shutil.copytree(small.path, Path("copy"))}


def page(shrunk):
    return (shrunk.path / "report.html").read_text()


def outcomes(shrunk):
    return {each["name"]: each["outcome"] for each in shrunk.result["tried"]}


def test_the_baseline_is_timed_once_for_the_candidates_and_again_for_the_winner(small):
    runs = [qr.open_run(path) for path in (*set(small.table.path), small.best.path)]
    *candidates, winner = (run.result["baseline"]["examples_per_second"] for run in runs)
    assert len(candidates) > 1 and len(set(candidates)) == 1 and winner != candidates[0]


def test_the_report_says_what_the_winner_does_to_the_scores_that_the_budget_leaves_free(small):
    before, after = (
        qr.open_run(model.path).result["variants"][model.variant]["metrics"]["macro_f1"]
        for model in (small.baseline, small.best)
    )
    assert f"macro F1 from {100 * before:.1f} to {100 * after:.1f}" in page(small)


def test_the_winner_is_the_smallest_that_meets_the_budget_and_its_file_has_its_numbers(small, call):
    table, test = small.table, qr.load_task(call["task"]).splits["test"]
    assert small.met and small.best.bytes == table.bytes[table[table.meets_budget].ship_bytes.idxmin()]
    assert small.best.ship_bytes < small.baseline.ship_bytes / 2 and small.front.on_front.all()
    assert {"quantized", "static-conv 32"} <= set(table.candidate) and outcomes(small)["embbert"].endswith("to win")
    for choice in (small.best, small.baseline):
        model = qr.load(choice.path, choice.variant)
        right = [model.labels[label] for label in test["label"]] == pd.Series(model.predict(list(test["text"])))
        assert (right.mean(), model.weight_bytes(), model.ship_bytes()) == (
            choice.score,
            choice.bytes,
            choice.ship_bytes,
        )
    assert (
        "is met" in page(small) and "reference, tfidf" in page(small) and qr.open_study(small.path).best == small.best
    )


def test_only_the_baseline_and_the_winner_are_scored_on_the_test_set(small):
    results = {file.parent: json.loads(file.read_text()) for file in small.path.glob("*/result.json")}
    reported = {path for path, result in results.items() if result["data"]["reported_on"] != "selection"}
    assert reported == {small.baseline.path, small.best.path} and len(results) > 3


def test_its_config_remakes_the_file(small):
    remade, best = qr.run(**small.config), small.best
    assert remade.path != best.path
    assert [file.read_bytes() for file in weight_files(remade.path / best.variant)] == [
        file.read_bytes() for file in weight_files(best.path / best.variant)
    ]


def test_the_same_call_returns_it_and_another_budget_reuses_its_runs(small, call, again):
    with counting_steps() as steps:
        assert qr.shrink(**call, max_drop=30).result == small.result
        assert qr.shrink(**again, max_drop=31).best.bytes == small.best.bytes and not steps
    fast = qr.shrink(**again, max_drop=30, prefer="speed")
    assert (
        fast.result["winner"]["candidate"] == fast.table.candidate[fast.table[fast.table.meets_budget].speedup.idxmax()]
    )


def test_when_nothing_meets_the_budget_the_nearest_are_shown(again):
    fast = qr.shrink(**again, min_speedup=1e6)
    assert (
        fast.best is None and fast.config is None and not fast.met and outcomes(fast)["embbert"].endswith("slow to win")
    )
    assert "Nothing met the budget" in page(fast) and "The nearest, on the validation set" in page(fast)


def test_a_winner_that_misses_on_the_test_set_is_reported(again):
    misses = Budget.misses

    def on_validation_only(budget, model, on_test_set=False):
        return ["max_drop"] if on_test_set else misses(budget, model)

    with patch.object(Budget, "misses", on_validation_only):
        missed = qr.shrink(**again, max_drop=31)
    assert missed.best and not missed.met and "but misses max_drop=31 on test" in page(missed)


def test_too_few_rows_are_said_and_let_no_student_win(again):
    with only("quantized", "static-conv 32"):
        strict = qr.shrink(**again, max_drop=0.01)
    assert "20 validation rows are too few" in page(strict)
    assert not strict.table[strict.table.agreement < 0.999].meets_budget.any()


def test_a_baseline_that_takes_all_the_time_is_said_to_at_its_start(call, caplog):
    hurried = qr.shrink(**call | {"out": "late", "max_steps": 9}, max_bytes=1e6, minutes=1e-6)
    said = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "The baseline alone will take" in said[0]
    assert hurried.best is None and hurried.front.empty and "More minutes would try more" in page(hurried)


def test_a_candidate_that_fails_is_reported_and_an_interrupted_search_resumes(call, caplog):
    given, train = call | {"out": "broken", "max_drop": 30}, RaggedTrainer.train
    qr.shrink(**given, minutes=1e-6)
    with interrupted_after(20):
        qr.shrink(**given)

    def failing(self, **options):
        return 1 / 0 if self.model.model.config.model_type == "electra" else train(self, **options)

    with patch.object(RaggedTrainer, "train", failing), caplog.at_level("INFO", "qresearch"):
        found = qr.shrink(**given)
    assert found.met and outcomes(found)["slim 2×8×16"].startswith("failed: ZeroDivisionError")
    assert "The best so far" in caplog.text and outcomes(qr.shrink(**given))["slim 2×8×16"] == "tried"


def test_the_teacher_is_asked_about_each_row_once(call):
    with (
        only("quantized", "static 32", "static-conv 32"),
        patch.object(teachers, "run_teacher", wraps=teachers.run_teacher) as asking,
    ):
        found = qr.shrink(**call | {"out": "once", "seed": 5}, max_bytes=1e6)
    runs = [qr.open_run(path).result for path in set(found.table.path)]
    taught = [160 * (1 + run["config"]["augment"]) for run in runs if run["config"]["teacher"]]
    assert len(taught) >= 2 and sum(len(ask.args[1]) for ask in asking.call_args_list) == max(taught)


def test_workers_train_the_same_students(small, call):
    found = qr.shrink(**call | {"out": "pooled"}, max_drop=30, workers=2)
    assert found.met and outcomes(found)["static-conv 32"] == "tried"


def test_without_labels_the_score_is_agreement_with_the_model(dense, reviews):
    texts = list(pd.read_csv(reviews).text)
    Path("texts.txt").write_text("\n".join([*texts, *texts[:7]]))
    with only("quantized", "static-conv 32"):
        found = qr.shrink(model=dense, unlabelled="texts.txt", max_drop=30, max_steps=40, calibration_rows=16)
    agreed = pd.Series(qr.load(found.best.path, found.best.variant).predict(texts)) == qr.load(dense).predict(texts)
    assert (
        found.met and found.baseline.score == 1 and agreed.mean() > 0.9 and found.best.bytes < found.baseline.bytes / 2
    )
    assert "7 rows of texts.txt were duplicates" in page(found) and "agreement with that model" in page(found)


def test_unlabelled_texts_lose_the_test_rows(again):
    test = list(qr.load_task(again["task"]).splits["test"]["text"])
    Path("more.txt").write_text("\n".join([*test, "a new one, good"]))
    with only("quantized"):
        found = qr.shrink(**again, unlabelled="more.txt", max_drop=30)
    assert "got 1 texts of more.txt; 20 were excluded" in page(found)


def test_a_language_model_is_shrunk_by_structured_pruning(toys, corpus):
    given = {name: value for name, value in corpus.items() if name not in ("quantize", "sparsity_curve")}
    with only("quantized", "trimmed", "structured 80%", "structured 60%", "structured 40%"):
        found = qr.shrink(**given, model=toys("llama", head="causal"), objective="clm", max_new_tokens=2, max_drop=50)
    assert found.met and found.result["winner"]["candidate"].startswith("structured")


def test_the_scoreboard_sets_the_winner_beside_a_rival(call):
    given = {name: call[name] for name in ("model", "max_steps", "precision")}
    with only("quantized", "static-conv 32"):
        shown = (
            scoreboard(tasks=call["task"], rivals="tfidf", max_drop=30, search_minutes=3, **given).save().read_text()
        )
    (task,) = json.loads(Path("runs/scoreboard/scoreboard.json").read_text())["tasks"]
    assert task["rivals"]["tfidf"]["score"]["value"] == 1 and task["holding"]["ours"]["chose"] > 0.5
    assert "our winner" in shown and "held on the test set of 1 of 1" in shown


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, "needs a budget"),
        ({"max_drop": -1}, "0 or more"),
        ({"max_drop": 1, "sparsity": 0.5}, "sets sparsity itself"),
        ({"max_drop": 1, "prefer": "both"}, "prefer must be one of"),
        ({"max_drop": 1, "unlabelled": "empty.txt"}, "empty.txt (has no text|is empty)"),
        ({"max_drop": 1, "unlabelled": "empty.txt", "task": None}, "not a fine-tuned classifier"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(call, more, message):
    Path("empty.txt").write_text("\n \n")
    with pytest.raises(qr.InputError, match=message):
        qr.shrink(**call | {"out": None} | more)
    assert not Path("runs").exists()


def test_a_rule_that_never_chose_a_model_is_not_said_to_have_held():
    truths = np.arange(40) % 2
    models = [TrialModel.model_construct(ship_bytes=1)]
    rates = holding_rates(Budget(Metric("accuracy"), 1), models, 1 - truths[None], truths, truths, 20, rounds=2)
    assert rates == dict.fromkeys(("ours", "plain"), {"chose": 0, "held": None})
