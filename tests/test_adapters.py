"""LoRA and QLoRA: what is saved is what was trained."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TEXTS, share, zeros
from peft import AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from transformers import BertModel

import qresearch as qr
from qresearch.models.toys import toy_model, toy_tokenizer

pytestmark = pytest.mark.slow


def logits(run, variant=None):
    return qr.load(run, variant).outputs(TEXTS)


def test_a_fresh_pooler_and_head_are_saved_with_the_adapter(quick):
    BertModel(toy_model().config, add_pooling_layer=False).save_pretrained("bare")
    toy_tokenizer().save_pretrained("bare")
    run = qr.run(**quick | {"model": "bare"}, method="lora")
    for seed in (1, 2):
        torch.manual_seed(seed)
        np.testing.assert_allclose(logits(run, "adapter"), logits(run, "dense"), atol=1e-5)
    adapter_file, base_file = run.path / "adapter/adapter_model.safetensors", Path("bare/model.safetensors")
    assert run.result["variants"]["adapter"]["bytes"] == adapter_file.stat().st_size + base_file.stat().st_size

    stock = AutoPeftModelForSequenceClassification.from_pretrained(run.path / "adapter")
    batch = toy_tokenizer()(TEXTS, padding=True, return_tensors="pt")
    np.testing.assert_allclose(stock(**batch).logits.detach(), logits(run, "dense"), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("bert", {"bits": 4}, 1e-4),
        ("gpt2", {"quant_type": "fp4", "double_quant": False}, 1e-4),
        ("distilbert", {"bits": 8}, 0.05),  # The 8-bit layer rounds its inputs too.
        ("gpt2", {"bits": 8}, 0.05),
    ],
)
def test_qlora_is_merged_into_the_base_that_it_was_trained_on(quick, toys, family, settings, tolerance):
    run = qr.run(**quick | {"model": toys(family)}, method="qlora", **settings)
    np.testing.assert_allclose(logits(run, "adapter"), logits(run, "dense"), atol=tolerance)
    saved = load_file(run.path / "adapter/adapter_model.safetensors")
    assert min(value.abs().max() for name, value in saved.items() if "lora_B" in name) > 0.003, "every layer learned"


def test_fine_tune_then_recover_in_8_bits_is_two_calls(dense, quick):
    more = {"model": dense.path, "lr": 1e-4, "max_steps": 2, "optimizer": "adamw_8bit"}
    run = qr.run(**quick | more, method="qlora", bits=8)
    assert run.result["variants"]["adapter"]["metrics"]["accuracy"] >= 0.95
    assert run.result["training"]["parameters_by_dtype"]["int8"] == 16384


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_merging_keeps_a_sparse_models_zeros_and_the_adapters_logits(dense, quick, method):
    sparse = qr.run(**quick | {"model": dense.path}, method="none", sparsity=0.6)
    run = qr.run(**quick | {"model": sparse.path}, method=method)
    assert zeros(run)[zeros(sparse)].all() and share(zeros(run)) == pytest.approx(0.6, abs=1e-3)
    np.testing.assert_allclose(logits(run, "adapter"), logits(run, "sparse"), atol=1e-4)
    assert np.abs(logits(run) - logits(sparse)).max() > 0.01


def test_an_unmerged_run_loads_quantizes_and_chains(quick):
    run = qr.run(**quick | {"quantize": "nf4"}, method="lora", merge=False)
    assert list(run.result["variants"]) == ["adapter", "nf4"] and not (run.path / "dense").exists()
    chained = qr.run(**quick | {"model": run.path}, method="none")
    np.testing.assert_allclose(logits(chained), logits(run), atol=1e-5)
    again = qr.run(**quick | {"model": run.path, "max_steps": 2}, method="lora")
    np.testing.assert_allclose(logits(again, "adapter"), logits(again, "dense"), atol=1e-5)


def test_an_adapter_refuses_a_base_that_has_changed_or_gone(quick):
    shutil.copytree(quick["model"], "base")
    run = qr.run(**quick | {"model": "base", "max_steps": 1}, method="lora")
    toy_model(seed=9).base_model.save_pretrained("base")
    with pytest.raises(qr.InputError, match="has changed since"):
        qr.load(run, "adapter")
    shutil.rmtree("base")
    with pytest.raises(qr.InputError, match="base model .* is missing"):
        qr.load(run, "adapter")
