"""Masked and causal language modelling, through the one path."""

import math
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, interrupted_after, page, share, zeros
from transformers import AutoModelForCausalLM, AutoTokenizer

import qresearch as qr


def test_a_decoder_learns_from_scratch_and_its_graphs_agree(corpus, toys):
    more = {"objective": "clm", "from_scratch": True, "quantize": ["int8", "int4"], "max_new_tokens": 12, "lr": 1e-2}
    run = qr.run(**corpus | more | {"max_steps": 120}, model=toys("gpt2", head="causal"))
    scores = [variant["metrics"]["perplexity"] for variant in run.result["variants"].values()]
    assert len(scores) == 3 and max(scores) < 1.1 * min(scores) < 2
    replies = [qr.load(run, name).predict(["the good w"])[0] for name in run.result["variants"]]
    assert all(reply.startswith("as ") and len(reply) == 12 for reply in replies)
    assert "perplexity" in page(run)


def test_a_sparse_masked_model_is_the_start_of_a_classifier(corpus, toys, quick):
    more = {"objective": "mlm", "whole_words": True, "sparsity": 0.5, "baseline": False, "quantize": ["int8"]}
    run = qr.run(**corpus | more, model=toys(head="masked"))
    assert (
        run.result["variants"]["sparse"]["metrics"]["perplexity"] < run.result["before"]["metrics"]["perplexity"] / 10
    )
    for name in ("sparse", "int8"):
        assert qr.load(run, name).predict_details(["the good [MASK] good"])[0]["tokens"][0] in (
            "the",
            "was",
            "good",
            "bad",
        )
    later = qr.run(**quick | {"model": run})
    assert share(zeros(later)) == 0.5 and torch.equal(zeros(later), zeros(run))


def test_masks_are_drawn_alike_after_an_interruption(corpus, toys):
    parameters = corpus | {"objective": "mlm", "model": toys(head="masked"), "max_steps": 12}
    with interrupted_after(9):
        qr.run(**parameters, out="broken")
    resumed = qr.run(**parameters, out="broken")
    assert resumed.result["training"]["resumed_from_step"] > 0
    assert_same_weights(resumed, qr.run(**parameters))


@pytest.mark.slow
def test_the_perplexity_of_gpt2_is_that_of_stock_transformers(real_data, plain):
    name, text = "distilbert/distilgpt2", (real_data / "wikitext-2/test.txt").read_text()[:2500]
    Path("text").mkdir()
    Path("text/test.txt").write_text(text)
    run = qr.run("text", objective="clm", model=name, method="none", max_length=256, max_new_tokens=2, **plain)
    model, ids = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"),
    )
    with torch.no_grad():
        blocks = [(model(block, labels=block).loss, block.numel() - 1) for block in ids.input_ids.split(256, 1)]
    direct = math.exp(sum(loss * count for loss, count in blocks) / sum(count for _, count in blocks))
    assert len(blocks) == 3 and run.result["variants"]["dense"]["metrics"]["perplexity"] == pytest.approx(
        direct, rel=1e-4
    )


def test_wikitext_without_a_train_file_says_so(real_data):
    assert "valid.txt takes its place" in qr.load_task("wikitext2", real_data).caveats[0]


@pytest.mark.parametrize(
    ("head", "parameters", "message"),
    [
        ("masked", {"objective": "clm"}, "needs a decoder"),
        ("causal", {"objective": "mlm"}, "cannot be used as a masked language model"),
        ("causal", {"objective": "clm", "trim_vocabulary": True}, "cannot be compared"),
        ("causal", {"objective": "clm", "teacher": "any"}, "teacher does not work for clm"),
        ("causal", {"objective": "clm", "whole_words": True}, "whole_words is for mlm"),
        (None, {"objective": "mlm", "method": "lora"}, "Use method='full'"),
    ],
)
def test_what_cannot_work_is_refused_before_training(corpus, toys, head, parameters, message):
    with pytest.raises(qr.InputError, match=message):
        qr.run(
            **corpus | parameters,
            model=toys("gpt2" if head == "causal" else "bert", **({"head": head} if head else {})),
        )
    assert not Path("runs").exists()


def test_outliers_before_the_vocabulary_layer_cost_int8_nothing(toys, corpus):
    """GPT-2's last norm gives a few dimensions hundreds of times the size of the rest."""
    folder = toys("gpt2", head="causal", hidden_size=64)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.transformer.ln_f.bias[5] = 300
        model.transformer.wte.weight[:, 5] /= 100
    model.save_pretrained("planted")
    AutoTokenizer.from_pretrained(folder).save_pretrained("planted")
    run = qr.run(**corpus | {"quantize": ["int8"]}, objective="clm", model="planted", method="none", max_new_tokens=1)
    dense, int8 = (variant["metrics"]["loss"] for variant in run.result["variants"].values())
    assert int8 == pytest.approx(dense, abs=0.01)
