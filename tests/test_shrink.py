"""`shrink`: what it chooses, on which rows, and what it says when the budget is not met."""

import json
import logging
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from helpers import counting_steps, interrupted_after

import qresearch as qr
from qresearch.cli.main import main
from qresearch.config.files import weight_files
from qresearch.report.style import times
from qresearch.results.scores import Estimate
from qresearch.runs import teachers
from qresearch.studies.shrink.agreement import Agreement
from qresearch.studies.shrink.budget import Budget
from qresearch.studies.shrink.candidates import candidates_for
from qresearch.training.trainer import RaggedTrainer
from reports.tools.scoreboard import scoreboard
from reports.tools.scoreboard_page import scoreboard_report

pytestmark = pytest.mark.slow

CANDIDATES = ("quantized", "static-conv 32", "trimmed", "embbert")
ROUNDS = ("sparse 80%", "sparse 90%")


def only(*names):
    def chosen(*given):
        return [candidate for candidate in candidates_for(*given) if candidate.name in names]

    return patch("qresearch.studies.shrink.candidates_for", chosen)


@pytest.fixture(scope="module", autouse=True)
def few_candidates():
    with only(*CANDIDATES):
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


def test_the_winner_has_one_speed_in_the_study_and_on_its_page(small):
    (speedup,) = small.table.speedup[small.table.bytes == small.best.bytes]
    assert small.result["winner"]["speedup"] == speedup
    assert small.best.examples_per_second / small.baseline.examples_per_second == pytest.approx(speedup)
    assert f"has {times(speedup)} its speed" in page(small)


def test_the_reports_commands_export_the_winner_and_the_alternatives(small):
    commands = set(re.findall(r"qresearch (export \S+) OUT", small.report()._repr_html_()))
    assert commands and "qresearch serve OUT" in page(small) and "it won" in page(small)
    for number, command in enumerate(commands):
        assert main([*command.split(), f"out-{number}"]) == 0
        assert qr.load(f"out-{number}").predict(["the good good"]) == ["positive"]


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
    assert "is met" in page(small) and "tfidf" in page(small) and qr.open_study(small.path).best == small.best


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
    assert "Nothing met the budget" in page(fast) and "it is not clear of min_speedup" in page(fast)


def test_a_winner_that_misses_on_the_test_set_is_reported(again):
    misses = Budget.misses

    def on_validation_only(budget, model, on_test_set=False):
        return ["max_drop"] if on_test_set else misses(budget, model)

    with patch.object(Budget, "misses", on_validation_only):
        missed = qr.shrink(**again, max_drop=31)
    assert missed.best and not missed.met and "but misses max_drop=31 on test" in page(missed)


def test_where_few_rows_prove_nothing_the_student_is_shown_beside_the_safe_choice(again):
    def unsure_of_students(agreement, folder):
        is_student = qr.open_run(folder.parent).record.config["teacher"]
        return 0.95, Estimate(value=-0.01, interval=[-0.05, 0.03]) if is_student else Estimate(value=0, interval=[0, 0])

    shutil.rmtree("copy/trials")
    with (
        only("quantized", "static-conv 32"),
        patch.object(Agreement, "compare", unsure_of_students),
        patch("qresearch.report.shrink._FAR_SMALLER", 1),
    ):
        strict = qr.shrink(**again, max_drop=1)
        said = repr(strict)
    assert "20 validation rows are too few" in page(strict) and strict.result["winner"]["candidate"] == "quantized"
    for text in (said, page(strict)):
        assert "may be good enough too: on 20 validation rows its drop is 1.00 (95% interval −3.00 to 5.00)" in text


def test_without_time_the_static_student_still_gets_its_turn_and_the_rest_is_named(call, caplog):
    with only("quantized", "static 32", *ROUNDS), caplog.at_level("INFO", "qresearch"):
        hurried = qr.shrink(**call | {"out": "late", "max_steps": 9}, max_bytes=1e6, minutes=1e-6)
    said = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "The baseline alone will take" in said[0] and outcomes(hurried)["static 32"] == "tried"
    assert re.search("no time for sparse 80%; sparse 90%. Those would take about .* minutes=", caplog.messages[-1])


def test_a_candidate_that_fails_is_reported_and_tried_again(again):
    shutil.rmtree("copy/trials")
    with only("quantized", "static-lstm 32"):
        with patch.object(RaggedTrainer, "train", side_effect=ZeroDivisionError):
            broken = qr.shrink(**again, max_bytes=1e6)
        assert broken.met and outcomes(broken)["static-lstm 32"].startswith("failed: ZeroDivisionError")
        assert outcomes(qr.shrink(**again, max_bytes=1e6))["static-lstm 32"] == "tried"


def test_a_search_that_is_killed_resumes_within_its_sparse_training(again):
    with only("quantized", *ROUNDS):
        with interrupted_after(45):
            qr.shrink(**again, max_drop=60)
        with counting_steps() as steps:
            resumed = qr.shrink(**again, max_drop=60)
    assert 50 < len(steps) < 100 and resumed.result["winner"]["candidate"] == "sparse 90%"
    assert resumed.best.variant == "native" and qr.load(resumed).predict(["the good good"]) == ["positive"]


def test_without_a_compiler_sparse_models_are_onnx_files_and_the_report_says_what_the_engine_would_add(again):
    missing = qr.InputError("There is no C compiler.")
    with (
        only("quantized", ROUNDS[0]),
        patch("qresearch.backends.native.backend.built_library", side_effect=missing),
        patch("qresearch.studies.shrink.candidates.built_library", side_effect=missing),
    ):
        plain = qr.shrink(**again, max_drop=60)
    assert set(plain.table.variant[plain.table.candidate == ROUNDS[0]]) == {"int8", "int4"}
    assert re.search("judged as ONNX files.* MB at 90%.*There is no C compiler", page(plain))


def test_a_cascade_wins_where_the_student_alone_misses(again):
    misses = Budget.misses

    def not_the_student(budget, model, on_test_set=False):
        return ["max_drop"] if model.candidate == "static-conv 32" else misses(budget, model, on_test_set)

    with (
        only("quantized", "static-conv 32", "cascade 95%"),
        patch("qresearch.studies.shrink.candidates._AGREEMENTS", [0.95]),
        patch.object(Budget, "misses", not_the_student),
        patch.object(Budget, "cost", lambda budget, model: model.cascade is None),
    ):
        fast = qr.shrink(**again, max_drop=30, prefer="speed")
    assert fast.met and fast.best.variant == "cascade" and "The cascade passes" in page(fast)
    assert qr.load(qr.export(fast, "shipped")).predict(["the good good"]) == ["positive"]


def test_the_winner_abstains_as_the_baseline_does(call):
    with only("quantized", "static-conv 32"):
        careful = qr.shrink(**call | {"out": "careful"}, max_drop=30, min_precision=0.7)
    assert careful.met and all(model.abstention.precision.value >= 0.7 for model in careful.record.models)
    assert qr.load(careful).served.abstention.min_precision == 0.7 and "min_precision=0.7 is met" in page(careful)


def test_the_budget_decides_the_validation_rows_and_another_budget_keeps_them(call):
    given = call | {"out": "larger", "max_steps": 2}
    with only("quantized"):
        first = qr.shrink(**given, max_drop=4)
        with counting_steps() as steps:
            second = qr.shrink(**given, max_drop=50)
    assert first.record.data.validation_rows == second.record.data.validation_rows == 36 and not steps
    assert set(first.table.path) == set(second.table.path)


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
    with only("quantized", "trimmed", "structured 40%"):
        found = qr.shrink(**given, model=toys("llama", head="causal"), objective="clm", max_new_tokens=2, max_drop=50)
    assert found.met and found.result["winner"]["candidate"].startswith("structured")


def test_the_scoreboard_sets_the_winner_beside_a_rival(call):
    given = {name: call[name] for name in ("model", "max_steps", "precision")}
    with only("quantized", "static-conv 32"):
        shown = scoreboard(tasks=call["task"], rivals="tfidf", max_drop=30, **given).save().read_text()
    result = json.loads(Path("runs/scoreboard/scoreboard.json").read_text())
    (task,) = result["tasks"]
    assert task["rivals"]["tfidf"]["score"]["value"] == 1 and task["holding"][0]["size"]["ours"]["chose"] > 0.5
    assert "our smallest" in shown and "the budget held in 2 of the 2 searches" in shown
    assert scoreboard_report(result, Path("again.html")).save().read_text() == shown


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
