"""`sparsity` alone: a dense teacher, and its pruned student."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same_weights, interrupted_after

import qresearch as qr
from qresearch.backends.native import build
from qresearch.backends.native.encoder import encoder_arrays
from qresearch.config.parameters import Config
from qresearch.runs.iterative_pruning import engine_obstacle, pruning_rounds
from qresearch.runs.request import make_request
from qresearch.runs.resolve import resolve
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


@pytest.mark.parametrize(
    "more, message",
    [
        ({"sparsity": 0, "embedding_bits": 2}, "for pruning during training"),
        ({"pruning": "magnitude", "embedding_bits": 2}, "for pruning during training"),
        ({"prune_embeddings": True, "embedding_bits": 2}, "freezes the embeddings"),
        ({"trim_to_bytes": 1000}, "Give trim_vocabulary=True"),
    ],
)
def test_embeddings_that_would_not_be_compressed_are_refused(given, more, message):
    with pytest.raises(qr.InputError, match=message):
        qr.Experiment(**given | more)


def test_dropout_can_be_turned_off(quick, toys):
    def trained(rate, dropout):
        model = toys(hidden_dropout_prob=rate, attention_probs_dropout_prob=rate)
        return qr.run(**quick | {"model": model, "max_steps": 2, "head_start": "random"}, dropout=dropout)

    turned_off = trained(0.5, dropout=False)
    assert_same_weights(turned_off, trained(0.0, dropout=True))
    assert qr.load(turned_off).model.config.hidden_dropout_prob == 0.5


def spec_of(parameters):
    return resolve(make_request(parameters["task"], {name: parameters[name] for name in parameters.keys() - {"task"}}))


def embeddings(run, variant="sparse"):
    return qr.load(run, variant).model.get_input_embeddings().weight


@pytest.mark.slow
def test_a_round_continues_from_the_last_one_and_resumes(quick, dense):
    first, second, *_ = pruning_rounds(spec_of(quick | {"max_steps": 30}), str(dense.path))
    shared = quick | {"baseline": dense.path}
    earlier = qr.run(**shared | first.values | {"model": dense.path})
    asked = shared | second.values | {"model": earlier.path, "evaluations": 3}  # Each saves a checkpoint.
    with interrupted_after(12):
        qr.run(**asked, out="killed")
    later = qr.run(**asked, out="killed")
    assert later.result["training"]["resumed_from_step"] == 10
    assert_same_weights(later, qr.run(**asked | {"quantize": []}, out="whole"))
    assert later.result["variants"]["sparse"]["sparsity"] == pytest.approx(0.9, abs=1e-3)
    assert later.result["variants"]["native"]["bytes"] < earlier.result["variants"]["native"]["bytes"]

    # The embeddings are quantized once, and the engine's file holds them exactly.
    assert torch.equal(embeddings(later), embeddings(earlier)) and len(embeddings(later).unique()) < 50
    stored = qr.load(later, "trimmed").model
    encoder_arrays(stored, None)
    assert torch.equal(stored.get_input_embeddings().weight, embeddings(later, "trimmed"))


def test_without_a_compiler_the_rounds_make_onnx_files(quick, dense, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "compiler", lambda: None)
    monkeypatch.setattr(build, "user_cache_path", lambda name: tmp_path)
    build.built_library.cache_clear()
    baseline = spec_of(quick)
    assert "needs a C compiler" in engine_obstacle(baseline)
    values = pruning_rounds(baseline, str(dense.path))[0].values
    assert values["quantize"] == ("int8", "int4") and "embedding_bits" not in values


@pytest.mark.slow
def test_the_vocabulary_is_trimmed_until_the_file_fits(quick, dense, caplog):
    asked = quick | {"model": dense.path, "method": "none", "trim_vocabulary": True, "quantize": "native"}
    usual = qr.run(**asked, trim_to_bytes=1000).result["variants"]
    assert "No vocabulary makes native fit in 1,000 bytes" in caplog.text
    limit = usual["native"]["bytes"] - 100
    fitted = qr.run(**asked, trim_to_bytes=limit).result["variants"]
    assert 0.98 * limit <= fitted["native"]["bytes"] <= limit
    assert fitted["trimmed"]["vocabulary"]["after"] < usual["trimmed"]["vocabulary"]["after"]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["tagging", "embedding", "rerank"])
def test_other_objectives_are_pruned_in_rounds(jobs, objective):
    given = jobs[objective] | {"max_steps": 3, "quantize": []}
    baseline = str(qr.run(**given).path)
    first = pruning_rounds(spec_of(given), baseline)[0]
    run = qr.run(**given | first.values | {"model": baseline, "baseline": baseline})
    assert list(run.result["variants"]) == ["sparse", "trimmed", "native"] and run.result["config"]["teacher"]
    assert run.result["variants"]["sparse"]["sparsity"] == pytest.approx(0.8, abs=1e-3)
