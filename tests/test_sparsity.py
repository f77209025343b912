"""Pruning and distillation, checked on the files that a run saves."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TEXTS, assert_same_weights, interrupted_after, pruned_weights, share, slow_after, zeros
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import qresearch as qr
from qresearch.models.toys import toy_tokenizer
from qresearch.runs import teachers
from qresearch.sparsity.schedules import cubic_sparsity
from qresearch.training import monitor

IN_TRAINING, AFTER_TRAINING = ["gradual", "static", "rigl", "admm"], ["magnitude", "wanda", "sparsegpt"]


@pytest.fixture
def onward(dense, quick):
    """Parameters that go on from the dense run."""
    return quick | {"model": dense.path, "baseline": False, "epochs": 2}


@pytest.mark.parametrize("pruning", IN_TRAINING + AFTER_TRAINING)
def test_half_of_the_weights_are_zero_in_the_saved_file(onward, pruning):
    run = qr.run(**onward | {"quantize": "nf4"}, sparsity=0.5, pruning=pruning)
    assert share(zeros(run)) == run.result["variants"]["sparse"]["sparsity"] == 0.5
    assert zeros(run, "nf4")[zeros(run)].all()
    assert (run.path / "dense").exists() == (pruning in AFTER_TRAINING)

    stock = AutoModelForSequenceClassification.from_pretrained(qr.export(run, "stock"))
    torch.testing.assert_close(stock.state_dict(), qr.load(run).model.state_dict(), rtol=0, atol=0)
    assert run.result["variants"]["sparse"]["bytes"] < 0.8 * Path("stock/model.safetensors").stat().st_size


@pytest.mark.parametrize("pruning", ["gradual", "static", "admm", *AFTER_TRAINING])
def test_two_of_every_four_inputs_are_zero(quick, toys, pruning):
    run = qr.run(**quick | {"model": toys("gpt2"), "epochs": 1}, pattern="2:4", pruning=pruning, baseline=False)
    for weight in pruned_weights(run).values():
        assert ((weight == 0).reshape(-1, 4).sum(1) == 2).all()


@pytest.mark.parametrize("pruning", ["gradual", "rigl", "sparsegpt", "admm"])
def test_each_layer_and_the_embeddings_get_their_own_sparsity(onward, pruning):
    run = qr.run(**onward, sparsity=[0.25, 0.75], prune_embeddings=True, pruning=pruning)
    assert run.result["variants"]["sparse"]["layer_sparsity"] == pytest.approx([0.25, 0.75, 0.5], abs=0.002)


def test_a_budget_for_the_whole_model_is_met(onward):
    run = qr.run(**onward, method="none", keep_parameters=15_000)
    assert run.result["variants"]["sparse"]["nonzero"] == pytest.approx(15_000, abs=40)  # The padding row is zero too.
    assert run.result["config"]["sparsity"] == qr.sparsity_for(onward["model"], keep_parameters=15_000)


def test_checkpoints_in_mid_run_have_the_scheduled_sparsity(quick):
    with interrupted_after(25):
        qr.run(**quick, sparsity=0.8, prune_start=0, prune_end=1, baseline=False, out="run")
    for step in (10, 20):
        saved = load_file(f"run/checkpoints/step-{step}/model.safetensors")
        flags = [(value == 0).flatten() for name, value in saved.items() if ".layer." in name and value.dim() == 2]
        assert share(torch.cat(flags)) == pytest.approx(cubic_sparsity(step / 30, 0.8), abs=1e-3)


def test_an_early_peak_is_not_kept_before_the_target_is_reached(quick, monkeypatch):
    monkeypatch.setattr(monitor.BestEpoch, "_rank", lambda self, entry: -entry["step"])
    run = qr.run(**quick, sparsity=0.9, baseline=False)
    assert run.result["training"]["best_step"] == 30 and share(zeros(run)) == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize("pruning", IN_TRAINING + AFTER_TRAINING)
@pytest.mark.slow
def test_pruning_a_sparse_checkpoint_further_keeps_its_zeros(onward, pruning):
    first = qr.run(**onward, method="none", sparsity=0.7)
    second = qr.run(**onward | {"model": first.path}, sparsity=0.9, pruning=pruning)
    assert zeros(second)[zeros(first)].all() and share(zeros(second)) == pytest.approx(0.9, abs=0.01)
    assert min(entry["sparsity"] for entry in second.result["training"]["history"]) >= 0.6999


def test_a_sparse_checkpoint_stays_sparse_on_another_task_unasked(onward):
    first = qr.run(**onward, method="none", sparsity=0.7)
    second = qr.run(**onward | {"model": first.path, "task": "sample"})
    assert torch.equal(zeros(second), zeros(first)) and list(second.result["variants"]) == ["sparse"]
    with pytest.raises(qr.InputError, match="70% sparse already"):
        qr.run(**onward | {"model": first.path}, sparsity=0.5)


@pytest.mark.slow
def test_rigl_moves_its_masks_and_static_does_not(onward):
    for pruning, moves in (("rigl", True), ("static", False)):
        short, long = (qr.run(**onward, sparsity=0.8, pruning=pruning, max_steps=steps) for steps in (1, 10))
        assert torch.equal(zeros(short), zeros(long)) != moves


def test_the_dense_twin_is_trained_once_and_reused(quick):
    plain = qr.run(**quick | {"quantize": "nf4"})
    pruned = [qr.run(**quick, sparsity=sparsity) for sparsity in (0.5, 0.9)]
    assert len(list(Path("runs").iterdir())) == 3
    for run in pruned:
        baseline, sparse = run.result["baseline"], run.result["variants"]["sparse"]
        assert Path(baseline["source"]).parent == plain.path
        assert baseline["metrics"] == plain.result["variants"]["dense"]["metrics"]
        assert sparse["difference"]["value"] == sparse["metrics"]["accuracy"] - baseline["metrics"]["accuracy"]


@pytest.mark.parametrize("family", slow_after(1, ["bert", "albert", "distilbert", "gpt2", "gpt_neox", "llama"]))
def test_structured_pruning_makes_a_smaller_dense_model(quick, toys, family):
    run = qr.run(**quick | {"model": toys(family), "epochs": 1, "quantize": "nf4"}, sparsity=0.6, pattern="structured")
    before, after = (
        sum(map(torch.numel, pruned_weights(path).values())) for path in (run.result["baseline"]["source"], run)
    )
    assert after / before == pytest.approx(0.4, abs=0.02) and not zeros(run).any()
    assert run.result["variants"]["sparse"]["path"] == "padding-free"
    loaded, batch = qr.load(run), toy_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    np.testing.assert_allclose(loaded.model(**batch).logits.detach(), loaded.outputs(TEXTS), atol=1e-5)
    assert "Layers removed" in run.report().save().read_text()


@pytest.mark.slow
def test_stock_transformers_opens_a_structured_model_whose_config_can_say_its_shape(onward):
    run = qr.run(**onward, sparsity=0.6, pattern="structured", structures=["layers", "neurons"])
    stock = AutoModelForSequenceClassification.from_pretrained(run.path / "sparse")
    assert (stock.config.num_hidden_layers, stock.config.intermediate_size) == (1, 38)
    torch.testing.assert_close(stock.state_dict(), qr.load(run).model.state_dict())

    headless = qr.run(**onward, sparsity=0.7, pattern="structured", method="none")
    with pytest.raises(qr.InputError, match="lost attention heads"):
        qr.export(headless, "stock")
    tuned = qr.run(**onward | {"model": headless.path}, method="lora")
    np.testing.assert_allclose(qr.load(tuned, "adapter").outputs(TEXTS), qr.load(tuned).outputs(TEXTS), atol=1e-5)


@pytest.mark.slow
def test_a_student_follows_its_teacher_rather_than_the_labels(dense, quick, toys, monkeypatch):
    frame = pd.read_csv(quick["task"])
    contrary = qr.run(**quick | {"task": frame.assign(label=frame["label"][::-1].to_numpy()), "epochs": 6})
    asked, teach = [], teachers.run_teacher
    monkeypatch.setattr(teachers, "run_teacher", lambda *arguments: asked.append(1) or teach(*arguments))
    student = quick | {"model": toys("gpt2", hidden_size=16), "epochs": 6, "distill_mix": 1, "temperature": [3, 1]}
    for weights, accuracy in (([9, 1], 1), ([1, 9], 0)):
        with monkeypatch.context() as patched:
            patched.setattr(monitor.BestEpoch, "_rank", lambda self, entry: entry["step"])
            run = qr.run(**student, teacher=[dense, contrary], teacher_weights=weights, distill_hidden=0.1)
        assert run.result["variants"]["dense"]["metrics"]["accuracy"] == pytest.approx(accuracy, abs=0.1)
    assert len(asked) == 4, "once for each teacher in each run, not in each epoch"


@pytest.mark.slow
def test_a_teacher_may_have_another_tokenizer_and_distillation_resumes(dense, quick):
    more = {"model": "google/bert_uncased_L-2_H-128_A-2", "lr": 3e-4, "teacher": dense.path, "distill_hidden": 1}
    with interrupted_after(12):
        qr.run(**quick | more, out="broken")
    run = qr.run(**quick | more, out="broken")
    assert run.result["variants"]["dense"]["metrics"]["accuracy"] >= 0.95
    assert_same_weights(run, qr.run(**quick | more))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"model_sparsity": 0.9}, "cannot be met"),
        ({"sparsity": 0.5, "keep_parameters": 100}, "only one of"),
        ({"pattern": "2:4", "sparsity": 0.7}, "which is sparsity 0.5"),
        ({"pattern": "3:7"}, "no multiple of 7"),
        ({"pattern": "2:4", "pruning": "rigl"}, "cannot keep pattern"),
        ({"pattern": "block"}, "pattern must be"),
        ({"pattern": "structured", "sparsity": 0.99}, "cannot reach"),
        ({"sparsity": 0.5, "pruning": "wander"}, "Did you mean 'wanda'"),
        ({"sparsity": 0.5, "pruning": "gradual", "method": "none"}, "does not work with method='none'"),
        ({"sparsity": 0.5, "baseline": "./no/such/run"}, "Cannot open the model"),
        ({"distill_hidden": 1}, "needs a teacher"),
    ],
)
def test_an_impossible_request_is_refused_before_training(quick, parameters, message):
    with pytest.raises(qr.InputError, match=message):
        qr.run(**quick | parameters)
    assert not Path("runs").exists()
