"""`sparsity` alone: a dense teacher, and its pruned student."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import assert_same_weights, interrupted_after

import qresearch as qr
from qresearch.config.parameters import Config
from qresearch.runs.sparse_recipe import times_dense


@pytest.fixture
def given(quick):
    return quick | {"sparsity": 0.8, "select_by": "loss"}


def test_sparsity_alone_trains_a_teacher_and_then_its_student(given, caplog):
    with caplog.at_level("INFO", "qresearch"):
        run, said = qr.run(**given), caplog.text
    assert run.result["config"]["pruning"] == "recipe" and len(list(Path("runs").iterdir())) == 2
    sparse, teacher = run.result["variants"]["sparse"], qr.open_run(Path(run.result["baseline"]["source"]).parent)
    assert sparse["sparsity"] == pytest.approx(0.8, abs=1e-3) and sparse["metrics"]["accuracy"] > 0.9
    assert 2 < run.result["training"]["steps"] / teacher.result["training"]["steps"] < 3
    assert said.count("The recipe will train for about") == 1
    assert said.index("needs about 132 steps") < said.index("Training ") < said.index("The recipe will")
    assert said.index("The recipe will") < said.index("Asking the teacher")
    assert qr.run(**run.result["config"]) == run and "distillation" in run.report().save().read_text()


def test_the_forecast_counts_layers_that_only_the_dense_run_freezes():
    dense, student = Config(max_steps=100, batch_size=10), Config(max_steps=240, batch_size=10)
    assert times_dense(dense, student, sequences=600, layers=6) == pytest.approx(1 + (720 + 60) / 300)
    assert times_dense(replace(dense, freeze_layers=3), student, sequences=600, layers=6) == pytest.approx(
        1 + 780 / 200
    )


def test_a_finished_model_is_its_own_teacher(given, dense):
    run = qr.run(**given | {"model": dense.path, "baseline": dense.path, "max_steps": 20})
    assert run.result["config"]["pruning"] == "recipe" and list(Path("runs").iterdir()) == [run.path]
    assert run.result["training"]["steps"] == 20


@pytest.mark.slow
def test_it_resumes_in_the_teacher_between_the_two_and_in_the_student(given):
    with interrupted_after(12):
        qr.run(**given, out="killed")
    with (
        patch("qresearch.runs.teachers._teacher_outputs", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        qr.run(**given, out="killed")
    (teacher,) = Path("runs").iterdir()
    assert qr.open_run(teacher).result["training"]["resumed_from_step"] == 10
    with interrupted_after(32):
        qr.run(**given, out="killed")
    assert (run := qr.run(**given, out="killed")).result["training"]["resumed_from_step"] > 0
    assert_same_weights(run, qr.run(**given, out="whole"))


@pytest.mark.parametrize("more", [{"baseline": False}, {"method": "lora"}, {"pruning": "gradual"}], ids=str)
def test_other_requests_prune_gradually_in_one_training(given, more):
    assert qr.Experiment(**given | more).config.pruning == "gradual"


def test_where_there_can_be_no_teacher_it_is_refused(corpus, toys):
    given = corpus | {"model": toys("llama", head="causal"), "objective": "clm", "sparsity": 0.5}
    assert qr.Experiment(**given).config.pruning == "gradual"
    with pytest.raises(qr.InputError, match="needs a teacher, but .* Use pruning='obd'"):
        qr.Experiment(**given, pruning="recipe")
    with pytest.raises(qr.InputError, match="For the sparse recipe use qr.run"):
        qr.SparsityCallback(0.5, "recipe")


def test_a_teacher_that_the_recipe_would_ignore_is_refused(given, dense):
    with pytest.raises(qr.InputError, match="its own dense model"):
        qr.Experiment(**given, pruning="recipe", teacher=dense.path)
