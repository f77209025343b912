"""What the trainer promises: the same weights, however the work is cut up."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TEXTS, assert_same_weights, first_gradients, interrupted_after, slow_after

import qresearch as qr
from qresearch.training import monitor

SETTINGS = {
    "dense": {"accumulate": 2, "batch_size": 8},
    "lora": {"method": "lora", "sparsity": 0.5, "baseline": False},
    "qlora": {"method": "qlora", "optimizer": "adamw_8bit"},
    "gradual": {"sparsity": 0.7, "baseline": False, "schedule": "one_cycle"},
    "rigl": {"sparsity": 0.7, "baseline": False, "pruning": "rigl", "packing": False},
}


@pytest.mark.parametrize("name", slow_after(2, SETTINGS))
def test_resuming_mid_epoch_and_at_its_end_gives_the_uninterrupted_weights(quick, name, monkeypatch):
    parameters = quick | SETTINGS[name] | {"select_by": "loss"}
    whole = qr.run(**parameters, out="whole")
    monkeypatch.setattr(monitor, "CHECKPOINT_SECONDS", 0)
    for step in (10, 14):
        with interrupted_after(step):
            qr.run(**parameters, out="broken")
    resumed = qr.run(**parameters, out="broken")
    assert resumed.result["training"]["resumed_from_step"] == 14
    assert resumed.result["training"]["best_step"] > 14
    assert resumed.result["training"]["evaluations"] == whole.result["training"]["evaluations"]
    assert_same_weights(whole, resumed)


@pytest.mark.slow
def test_the_overlap_loss_is_trained_resumed_and_left_out_of_the_saved_model(quick):
    frame = pd.read_csv(quick["task"])
    pairs = quick | {"task": frame.assign(text_pair=frame["text"][::-1].to_numpy()), "select_by": "loss"}
    plain, whole = qr.run(**pairs), qr.run(**pairs, overlap_loss=3)
    with interrupted_after(15):
        qr.run(**pairs, overlap_loss=3, out="broken")
    assert_same_weights(whole, qr.run(**pairs, overlap_loss=3, out="broken"))
    assert whole.result["training"]["history"][0]["loss"] > plain.result["training"]["history"][0]["loss"] + 1
    assert qr.load(whole).model.state_dict().keys() == qr.load(plain).model.state_dict().keys()
    with pytest.raises(qr.InputError, match="needs pairs"):
        qr.run(**quick, overlap_loss=3)


def test_a_damaged_checkpoint_costs_only_the_work_since_the_one_before(quick):
    with interrupted_after(25):
        qr.run(**quick, out="broken")
    with open("broken/checkpoints/step-20/optimizer.pt", "r+b") as file:
        file.truncate(100)
    resumed = qr.run(**quick, out="broken")
    assert resumed.result["training"]["resumed_from_step"] == 10
    assert_same_weights(resumed, qr.run(**quick))


def test_a_failure_after_training_repeats_no_step(quick):
    with patch("qresearch.runs.variants.save_model", side_effect=OSError("disk full")), pytest.raises(OSError):
        qr.run(**quick | {"max_steps": 15}, out="broken")
    resumed = qr.run(**quick | {"max_steps": 15}, out="broken")
    assert resumed.result["training"]["resumed_from_step"] == 15
    assert_same_weights(resumed, qr.run(**quick | {"max_steps": 15}))


@pytest.mark.parametrize("limit", [8, 7])
def test_gradients_do_not_depend_on_how_a_step_is_split(quick, toys, limit, monkeypatch):
    found, toy = [], toys(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    for batch_size, accumulate, tokens_in_a_part in ((8, 1, 1000), (2, 4, 1000), (8, 1, 30)):
        monkeypatch.setattr("qresearch.training.trainer.part_size", lambda config, size=tokens_in_a_part: size)
        more = {"model": toy, "batch_size": batch_size, "accumulate": accumulate, "limit": limit, "max_grad_norm": 0}
        found.append(first_gradients(**quick | more))
    assert found[0]["model.classifier.weight"].norm() > 0.01
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=1e-5, rtol=0)


def test_the_best_epoch_is_the_one_that_is_saved(quick):
    quick = quick | {"head_start": "random"}
    first = qr.run(**quick | {"epochs": 1, "schedule": "constant", "warmup": 0})
    with patch.object(monitor.BestEpoch, "_rank", lambda self, entry: -entry["step"]):
        longer = qr.run(**quick | {"epochs": 3, "schedule": "constant", "warmup": 0})
    assert (longer.result["training"]["best_step"], longer.result["training"]["steps"]) == (10, 30)
    assert_same_weights(first, longer)


def test_a_loss_that_is_not_finite_stops_the_run_with_advice(quick):
    with pytest.raises(qr.InputError, match="not finite.*Lower lr"):
        qr.run(**quick | {"lr": 1e30})


def test_precision_can_be_overridden_and_is_recorded(quick):
    runs = [qr.run(**quick | {"precision": name, "max_steps": 3}) for name in ("bf16", "fp32")]
    assert [run.result["training"]["precision"] for run in runs] == ["bf16", "fp32"]
    difference = np.abs(qr.load(runs[0]).outputs(TEXTS) - qr.load(runs[1]).outputs(TEXTS)).max()
    assert 0 < difference < 0.3


@pytest.mark.parametrize("setting", ["MIXED_PRECISION=bf16", "DYNAMO_BACKEND=INDUCTOR", "USE_FSDP=true"])
def test_an_accelerate_config_that_would_override_the_run_is_refused(quick, monkeypatch, setting):
    monkeypatch.setenv(*f"ACCELERATE_{setting}".split("="))
    with pytest.raises(qr.InputError, match=setting):
        qr.run(**quick)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_compiled_run_trains_through_traced_graphs_to_the_same_answers(quick, toys):
    def noting(graph, inputs):  # In place of Inductor, which takes minutes.
        graphs.append(graph)
        return graph.forward

    graphs, toy = [], toys(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    shared = quick | {"model": toy, "max_steps": 4, "packing": False}
    with torch.compiler.set_stance(force_backend=noting):
        compiled = qr.run(**shared, compile=True)
    assert any("scaled_dot_product_attention" in graph.code for graph in graphs)
    np.testing.assert_allclose(qr.load(compiled).outputs(TEXTS), qr.load(qr.run(**shared)).outputs(TEXTS), atol=1e-4)


def test_progress_tells_the_time_remaining_and_the_parameters(quick, caplog):
    with caplog.at_level("INFO", "qresearch"):
        training = qr.run(**quick, method="qlora", max_steps=2).result["training"]
    assert training["parameters_by_dtype"]["nf4"] == 16384
    assert f"Training {training['trainable_parameters']:,} parameters" in caplog.text
    assert "16,384 nf4" in caplog.text and "remaining" in caplog.text
