"""int8, int4 and vocabulary trimming, through the public interface."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from conftest import ROOT
from helpers import TEXTS, interrupted_after, slow_after
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qresearch as qr
from qresearch.backends.onnx.export import onnx_model
from qresearch.backends.onnx.graph import stored_codes
from qresearch.backends.onnx.runtime import open_session
from qresearch.backends.quantizers import QUANTIZERS, Quantizer
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.features import mean_features
from qresearch.models.layers import matrix
from qresearch.models.tokens import tokenize
from qresearch.models.toys import toy_model, toy_texts
from qresearch.quantization.schemes import Scheme, simulated, with_gptq
from qresearch.sparsity.masks import prunable
from qresearch.training.trainer import RaggedTrainer

UNSEEN = toy_texts(64, seed=9)


@pytest.fixture(scope="module")
def finished(dense, quick):
    """Parameters that compress the trained toy without training it."""
    return {"task": quick["task"], "model": dense.path, "method": "none", "sparsity_curve": []}


def distance(run, variant, reference="dense", texts=UNSEEN):
    return np.sqrt(np.mean((qr.load(run, variant).outputs(texts) - qr.load(run, reference).outputs(texts)) ** 2))


def codes(run, variant):
    model = stored_codes(run.path / variant / "model.onnx", qr.load(run, variant).source.skeleton())
    return {name: matrix(layer) for name, layer in prunable(model).items()}


@pytest.mark.parametrize("family", slow_after(2, ARCHITECTURES))
def test_every_family_is_exported_after_losing_heads_and_keeps_its_answers(quick, toys, family):
    structured = {"sparsity": 0.5, "pattern": "structured", "structures": "heads,neurons", "calibration_rows": 32}
    trained = qr.run(**quick | {"model": toys(family), "max_steps": 2, "head_start": "random"})
    more = {"model": trained.path, "method": "none", "quantize": "int8,int4", "trim_vocabulary": True}
    run = qr.run(**quick | more | structured)
    variants = run.result["variants"]
    assert (
        list(variants) == ["dense", "sparse", "trimmed", "int8", "int4"]
        and run.result["structure"]["after"]["heads"] < 4
    )
    assert variants["trimmed"]["parameters"] == variants["int8"]["parameters"] == variants["int4"]["parameters"]
    texts = list(pd.read_csv(quick["task"])["text"])
    size = np.abs(qr.load(run, "sparse").outputs(texts)).mean()
    assert distance(run, "int8", "trimmed", texts) < 0.1 * size and distance(run, "int4", "trimmed", texts) < 0.5 * size


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("llama", {"attention_bias": True, "head_dim": 16}),
        ("albert", {"num_hidden_layers": 4, "num_hidden_groups": 2}),
        ("bert", {"hidden_act": "relu", "num_labels": 1}),
    ],
)
def test_the_float_graph_follows_unusual_settings(family, settings):
    model, ids = toy_model(family, **settings).eval(), torch.tensor([[2, 9, 17, 5, 3]])
    fed = {"input_ids": ids.numpy(), "attention_mask": np.ones((1, 5), np.int64)}
    found = open_session(onnx_model(model, {}, False).SerializeToString()).run(None, fed)[0]
    np.testing.assert_allclose(found, model(ids).logits.detach(), atol=1e-5)


def test_the_manuals_example_gives_our_answers_without_torch_from_a_moved_folder(quick):
    frame = pd.read_csv(quick["task"]).assign(text_pair="the was " * 20)
    run = qr.run(
        **quick | {"task": frame, "quantize": "int8,int4", "max_length": 24, "epochs": 6}, long_texts="truncate"
    )
    pairs = list(zip(frame["text"], frame["text_pair"], strict=True))
    example = re.search(r"```python\n(import json.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)[1]
    assert len(example.splitlines()) <= 11
    for variant in ("int8", "int4"):
        shutil.copytree(run.path / variant, variant)
        script = re.sub(r"folder, texts = .*", f"folder, texts = {variant!r}, {pairs!r}", example)
        script += (
            "import sys; print(logits.tolist()); assert not {'torch', 'qresearch', 'transformers'} & set(sys.modules)"
        )
        printed = subprocess.check_output(
            [sys.executable, "-c", script], text=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        )
        answers, logits = map(ast.literal_eval, printed.splitlines())
        assert answers == qr.load(run, variant).predict(pairs) and len(set(answers)) == 2
        np.testing.assert_allclose(logits, qr.load(run, variant).outputs(pairs), atol=0.01)


@pytest.mark.parametrize("scales", ["fixed", "per_token"])
def test_an_int8_answer_does_not_depend_on_the_batch(finished, scales):
    run = qr.run(**finished, quantize="int8", input_scales=scales)
    layers, model = run.result["variants"]["int8"]["quantization"]["layers"], qr.load(run, "int8")
    assert {layer.get("input_scale") for layer in layers.values()} == {scales, None}
    np.testing.assert_allclose(model.outputs(UNSEEN), [model.outputs([text])[0] for text in UNSEEN], atol=1e-5)
    assert model.predict([]) == [] and type(model.model).__name__ == "InferenceSession"


def test_int4_is_packed_on_disk_and_widened_once_unless_it_generates(dense, toys):
    graph = onnx.load(dense.path / "int4/model.onnx").graph
    packed = {tensor.name: len(tensor.raw_data) for tensor in graph.initializer if tensor.name.endswith(".int4")}
    weights = prunable(qr.load(dense).model, embeddings=True)
    assert packed == {f"{name}.int4": layer.weight.numel() // 2 for name, layer in weights.items()}
    open_session(dense.path / "int4/model.onnx", optimized_model_filepath="loaded.onnx")
    loaded = onnx.load("loaded.onnx").graph
    products = [node.input[1] for node in loaded.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(products) == 13 and set(products) <= {tensor.name for tensor in loaded.initializer}
    qr.quantize(toys("llama", head="causal"), "int4", rounding="nearest", out="decoder")
    assert sum(node.op_type == "MatMulNBits" for node in onnx.load("decoder/model.onnx").graph.node) == 15


def test_gptq_is_nearer_than_rounding_to_the_nearest_on_held_out_rows(finished):
    """In the blocks' states: a toy's two logits mostly show the rounding of its embeddings, which both share."""
    splits, states = qr.load_task(finished["task"]).splits, {}
    for rounding in ("none", "gptq", "nearest"):
        dense = qr.load(finished["model"])
        train, test = (tokenize(dense.tokenizer, list(splits[name]["text"]), 64) for name in ("train", "test"))
        recipe = dict.fromkeys(prunable(dense.model) if rounding != "none" else (), Scheme(4, 64))
        with simulated(dense.model, with_gptq(dense.model, recipe, train, {}) if rounding == "gptq" else recipe):
            states[rounding] = mean_features(dense.model, test)
    gptq, nearest = (np.linalg.norm(states[name] - states["none"]) for name in ("gptq", "nearest"))
    assert gptq < 0.7 * nearest
    runs = [qr.run(**finished, quantize="int4", rounding=rounding) for rounding in ("gptq", "nearest")]
    assert not np.array_equal(*(qr.load(run, "int4").outputs(UNSEEN) for run in runs))


@pytest.mark.parametrize("qat_steps", [0, 4])
def test_a_pruned_pattern_survives_quantization(finished, qat_steps):
    run = qr.run(**finished, pattern="2:4", quantize="int8,int4", qat_steps=qat_steps, qat_lr=0.02)
    pruned = {name: matrix(layer) == 0 for name, layer in prunable(qr.load(run).model).items()}
    for variant in ("int8", "int4"):
        for name, stored in codes(run, variant).items():
            assert not stored[pruned[name]].any() and (stored == 0).reshape(-1, 4).sum(1).min() >= 2
        assert 0.5 <= run.result["variants"][variant]["sparsity"] < 0.6


def test_recovery_brings_int4_nearer_to_the_float_model_and_resumes(finished, quick):
    coarse = finished | {"quantize": "int4", "rounding": "nearest"}
    texts = list(qr.load_task(finished["task"]).splits["test"]["text"])
    run = qr.run(**coarse, qat_steps=20, qat_lr=1e-3, select_by="loss")
    assert run.result["variants"]["int4"]["quantization"]["recovery"]["steps"] == 20
    assert (
        run.result["variants"]["int4"]["metrics"]["loss"]
        < qr.run(**coarse).result["variants"]["int4"]["metrics"]["loss"]
    )
    with interrupted_after(12):
        qr.run(**coarse, qat_steps=20, qat_lr=1e-3, select_by="loss", out="again")
    again = qr.run(**coarse, qat_steps=20, qat_lr=1e-3, select_by="loss", out="again")
    np.testing.assert_array_equal(qr.load(again, "int4").outputs(texts), qr.load(run, "int4").outputs(texts))


def test_the_most_sensitive_layers_keep_more_bits(finished, dense):
    run = qr.run(**finished, quantize="int8,int4", keep_sensitive=6)
    for name, usual, spared in (("int8", 8, 32), ("int4", 4, 8)):
        layers = run.result["variants"][name]["quantization"]["layers"].values()
        assert [layer["bits"] for layer in sorted(layers, key=lambda layer: -layer["sensitivity"])] == [spared] * 6 + [
            usual
        ] * 7
        assert run.result["variants"][name]["bytes"] > dense.result["variants"][name]["bytes"]
    assert distance(run, "int4") < distance(dense, "int4")
    assert "layer quantized alone" in run.report().save().read_text()


def test_a_quantized_regressor_answers_in_the_users_units(quick):
    frame = pd.read_csv(quick["task"])
    frame["label"] = np.where(frame["label"] == "positive", 9000.5, 1000.5) + frame.index
    run = qr.run(
        **quick | {"task": frame, "epochs": 8, "quantize": "int8"}, qat_steps=3, sensitivity=True, select_by="loss"
    )
    assert np.median(np.abs(qr.load(run, "int8").predict(frame["text"]) - frame["label"])) < 1000


def test_a_real_vocabulary_is_trimmed_by_the_training_rows_alone():
    train = pd.DataFrame({"text": [f"a {word} film, part {n}" for n in range(20) for word in ("dreadful", "lovely")]})
    test = pd.DataFrame({"text": ["a marvellous film", "an atrocious film"]})
    splits = {
        name: rows.assign(label=["no", "yes"] * (len(rows) // 2))
        for name, rows in {"train": train, "test": test}.items()
    }
    run = qr.run(
        splits, model="google/bert_uncased_L-2_H-128_A-2", max_steps=1, trim_vocabulary=True, sparsity_curve=[]
    )
    tokenizer = AutoTokenizer.from_pretrained(run.path / "trimmed")
    stock = AutoModelForSequenceClassification.from_pretrained(run.path / "trimmed")
    assert tokenizer.tokenize("Dreadful") == ["dreadful"] and len(tokenizer.tokenize("marvellous")) > 3
    assert tokenizer.unk_token not in tokenizer.tokenize("naïve “zebra” – €5")
    logits = stock(**tokenizer([("a lovely film", "part 3")], return_tensors="pt")).logits.detach()
    original = AutoTokenizer.from_pretrained(run.path / "dense")([("a lovely film", "part 3")], return_tensors="pt")
    np.testing.assert_allclose(logits, qr.load(run).model(**original).logits.detach(), atol=1e-6)
    variants = run.result["variants"]
    assert variants["int8"]["bytes"] * 3 < variants["trimmed"]["bytes"] < variants["dense"]["bytes"] / 3


def test_a_quantizer_that_fails_loses_nothing_and_is_tried_again(quick):
    def out_of_memory(order):
        raise MemoryError("no room")

    parameters = quick | {"quantize": "int8,int4"}
    with patch.dict(QUANTIZERS, int8=Quantizer(out_of_memory)):
        run = qr.run(**parameters)
    assert list(run.result["variants"]) == ["dense", "int4"] and run.result["failed"] == {
        "int8": "MemoryError: no room"
    }
    assert "int8 failed" in run.report().save().read_text() and qr.load(run, "int4").predict(TEXTS)
    with patch.object(RaggedTrainer, "train", side_effect=AssertionError("trained again")):
        again = qr.run(**parameters)
    assert list(again.result["variants"]) == ["dense", "int8", "int4"] and not again.result["failed"]
    assert again.predictions("dense") == run.predictions("dense") and not (again.path / "checkpoints").exists()


def test_what_cannot_be_quantized_is_refused_before_training(quick, toys, dense):
    only_test = {"test": pd.read_csv(quick["task"])}
    for parameters, message in (
        ({"model": toys("mixtral", num_key_value_heads=2), "quantize": "int8"}, "cannot be exported as int8: most"),
        ({"quantize": "int4", "keep_sensitive": 13}, "has 13 layers"),
        ({"quantize": "nf4", "qat_steps": 3}, "quantize has neither"),
        ({"group_size": 48}, "group_size must be one of"),
        ({"model": dense.path / "int8"}, "already quantized"),
        ({"teacher": dense.path / "int8"}, "is an ONNX graph"),
        ({"task": only_test, "model": dense.path, "method": "none", "quantize": "int4"}, "rounding='nearest'"),
        ({"task": only_test, "model": dense.path, "method": "none", "trim_vocabulary": True}, "no train split"),
    ):
        with pytest.raises(qr.InputError, match=message):
            qr.run(**quick | parameters)
    assert not Path("runs").exists()
    scored = qr.run(only_test, model=dense.path, method="none", sparsity_curve=[])
    assert "those of 12 a scale per token" in scored.report().save().read_text()


def test_onnx_runtime_starts_without_telemetry(tmp_path):
    env = {name: value for name, value in os.environ.items() if name not in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME")}
    script = "import os; from qresearch.serving.model import onnxruntime; onnxruntime(); "
    script += "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=env | {"HOME": str(tmp_path)}).strip() == b"1"
    assert not list(tmp_path.iterdir()), "no identifier for the device was stored"
