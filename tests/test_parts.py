"""qr.prune, qr.quantize, qr.evaluate and qr.SparsityCallback, on models in memory."""

import copy
import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TEXTS, share
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, Trainer, TrainingArguments

import qresearch as qr
from qresearch.models.toys import toy_decoder_tokenizer, toy_model, toy_texts, toy_tokenizer
from qresearch.sparsity.census import count_weights
from qresearch.sparsity.masks import prunable


@pytest.fixture(scope="module")
def task(reviews):
    return qr.load_task(reviews)


@pytest.fixture
def given(dense):
    """A trained model and its tokenizer, as arguments."""
    loaded = qr.load(dense)
    return {"model": loaded.model, "tokenizer": loaded.tokenizer}


def zeros(model):
    return torch.cat([(layer.weight == 0).flatten() for layer in prunable(model).values()])


def state(model):
    modes = [module.training for module in model.modules()]
    return repr(model.config.to_dict()), modes, [value.tolist() for value in model.state_dict().values()]


def test_evaluate_gives_the_runs_numbers_however_the_model_is_given(dense, task, given):
    measured, before = dense.result["variants"], qr.evaluate(**given, task=task)
    for found in (before, qr.evaluate(dense, task), qr.evaluate(qr.load(dense), task)):
        assert found.metrics == pytest.approx(measured["dense"]["metrics"], abs=1e-5)
        assert found.interval == measured["dense"]["interval"]
    after = qr.evaluate(dense.path / "int4", task, against=before)
    assert after.difference == measured["int4"]["difference"] and after.predictions() == dense.predictions("int4")
    assert "20 test rows of reviews" in repr(after) and "95% interval" in after._repr_html_()
    with pytest.raises(qr.InputError, match="for the same 20 validation rows"):
        qr.evaluate(dense, task, against=before, split="validation")


def test_labels_are_matched_by_name_and_placeholders_by_order_with_a_note(task, given):
    model, right = given["model"], qr.evaluate(**given, task=task)
    model.config.id2label = {0: "POSITIVE", 1: "NEGATIVE"}
    assert qr.evaluate(**given, task=task).score == pytest.approx(1 - right.score) and not right.notes
    model.config.id2label = {0: "LABEL_0", 1: "LABEL_1"}
    unnamed = qr.evaluate(**given, task=task)
    assert unnamed.score == right.score > 0.9 and "taken for 'negative', 'positive'" in unnamed.notes[0]
    assert qr.evaluate(qr.quantize(**given, calibration=TEXTS), task).score == right.score
    model.config.id2label = {0: "ham", 1: "spam"}
    with pytest.raises(qr.InputError, match="predicts the labels 'ham', 'spam'"):
        qr.evaluate(**given, task=task)


@pytest.mark.parametrize("how", [{"pruning": "sparsegpt"}, {"pattern": "structured"}], ids=str)
def test_the_parts_make_the_weights_that_a_run_makes(dense, task, given, how):
    run = qr.run(task, model=dense, method="none", sparsity=0.5, **how, quantize="int4", sparsity_curve=[])
    pruned = qr.prune(**given, sparsity=0.5, method=how.get("pruning"), pattern=how.get("pattern"), calibration=task)
    torch.testing.assert_close(pruned.state_dict(), qr.load(run).model.state_dict(), rtol=0, atol=0)
    qr.quantize(**given, method="int4", calibration=task, out="small")
    assert Path("small/model.onnx").read_bytes() == (run.path / "int4/model.onnx").read_bytes()


def test_only_prune_changes_the_callers_model(task, given):
    model = given["model"].train()
    model.bert.embeddings.eval()
    model.config.id2label, model.config.architectures = {0: "LABEL_0", 1: "LABEL_1"}, None
    before, random = state(model), torch.get_rng_state()
    qr.evaluate(**given, task=task)
    qr.quantize(**given, method="nf4")
    asked = {"method": "none", "sparsity": 0.5, "quantize": [], "sparsity_curve": []}
    run = qr.run(task, **given, **asked)
    assert state(model) == before and torch.equal(torch.get_rng_state(), random)
    assert (
        qr.run(task, **given, **asked) == qr.run(**run.result["config"]) == run and "no names" in run.result["notes"][0]
    )
    qr.prune(**given, sparsity=0.25, method="wanda", calibration=TEXTS)
    assert state(model)[:2] == before[:2] and qr.run(task, **given, **asked).path != run.path


def test_a_model_in_memory_trains_as_its_folder_does(dense, quick, given):
    short = quick | {"max_steps": 2}
    first, second = qr.run(**short | {"model": dense}), qr.run(**short | given)
    torch.testing.assert_close(qr.load(first).model.state_dict(), qr.load(second).model.state_dict(), rtol=0, atol=0)


def test_magnitude_prunes_any_module():
    layers = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).bfloat16()
    qr.prune(layers, [0.25, 0.75])
    assert [share(layers[index].weight == 0) for index in (0, 1, 3)] == [0, 0.25, 0.75]
    assert (qr.prune(nn.Linear(8, 3), pattern="2:4").weight.view(-1, 4).count_nonzero(1) == 2).all()
    body = qr.prune(toy_model().bert, 0.5, "wanda", calibration=qr.load_task("sample"), tokenizer=toy_tokenizer())
    assert share(zeros(body)) == 0.5 and body.pooler.dense.weight.all()


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_an_encoder_with_a_decoder_loses_weights_in_both(method):
    sizes = {"vocab_size": 160, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **sizes))
    qr.prune(model, 0.5, method, calibration=TEXTS, tokenizer=toy_tokenizer())
    assert all(0.3 < found < 0.7 for found in count_weights(model)["layer_sparsity"]) and model.lm_head.weight.all()
    assert {name.split(".")[0] for name in prunable(model)} == {"encoder", "decoder"}


def test_pefts_own_merge_keeps_the_zeros():
    model = get_peft_model(toy_model(), LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)).eval()
    before = qr.prune(model, 0.5)(ids := torch.tensor([[2, 9, 3]])).logits
    torch.testing.assert_close((merged := model.merge_and_unload())(ids).logits, before)
    assert share(zeros(merged)) == 0.5


def test_a_decoder_and_a_span_finder_are_quantized_and_scored(corpus, questions):
    decoder = {"model": toy_model("llama", head="causal"), "tokenizer": toy_decoder_tokenizer()}
    finder = {"model": toy_model(head="span"), "tokenizer": toy_tokenizer()}
    for given, task, inputs in (
        (decoder, qr.load_task(corpus["task"], objective="clm"), TEXTS),
        (finder, qr.load_task(questions["task"]), [{"question": "was", "context": text} for text in TEXTS]),
    ):
        before = qr.evaluate(**given, task=task)
        after = qr.evaluate(qr.quantize(**given, method="int8", calibration=inputs), task, against=before)
        assert after.metrics["loss"] == pytest.approx(before.metrics["loss"], rel=0.02) != 0
    assert decoder["tokenizer"].pad_token is None
    with pytest.raises(qr.InputError, match="is a task for a text classifier"):
        qr.evaluate(**decoder, task="sample")


def test_quantize_keeps_what_is_not_its_own(given, dense):
    small = qr.quantize(**given, method="int8")
    folder = small.source.folder
    assert small.predict(TEXTS) == qr.load(dense).predict(TEXTS) and folder.is_dir()
    del small
    gc.collect()
    assert not folder.exists()
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    qr.quantize(dense, "nf4", out="small")
    for out, overwrite in (("small", False), ("mine", True), (dense.path / "int8", True)):
        with pytest.raises(qr.InputError, match="is not empty"):
            qr.quantize(dense, "fp4", out=out, overwrite=overwrite)
    assert (
        qr.quantize(dense, "int8", out="small", overwrite=True).source.only_predicts and Path("mine/notes.txt").exists()
    )


def test_bad_input_says_what_to_do(task, dense, given):
    model, before = given["model"], state(given["model"])
    for call, words in {
        lambda: qr.prune(nn.Conv1d(2, 2, 1), 0.5): "no linear layers",
        lambda: qr.prune(str(dense.path), 0.5): "Expected a model",
        lambda: qr.prune(model): "Give a sparsity",
        lambda: qr.prune(model, 50): "0.5 means 50%",
        lambda: qr.prune(model, 0.5, "wnda"): "Did you mean 'wanda'",
        lambda: qr.prune(model, 0.5, "gradual"): "qr.SparsityCallback",
        lambda: qr.prune(model, 0.5, "sparsegpt"): "Give calibration=",
        lambda: qr.prune(model, 0.5, "wanda", calibration=task): "needs its tokenizer",
        lambda: qr.prune(**given, sparsity=0.5, method="wanda", calibration=[]): "calibration is empty",
        lambda: qr.prune(**given, sparsity=0.5, pattern="structured", calibration=TEXTS): "needs labels",
        lambda: qr.prune(qr.load(dense, "nf4").model, 0.5): "quantized already",
        lambda: qr.prune(qr.prune(copy.deepcopy(model), 0.8), 0.5): "80% sparse already",
        lambda: qr.quantize(model, "int8"): "needs its tokenizer",
        lambda: qr.quantize(**given, method="int4"): "calibration for int4",
        lambda: qr.quantize(**given, method="int5"): "Unknown quantizer",
        lambda: qr.quantize(**given, qat_steps=2): "is for a run",
        lambda: qr.quantize(dense.path / "int8", "nf4"): "already quantized",
        lambda: qr.quantize(nn.Linear(2, 2), tokenizer=given["tokenizer"]): "needs a transformers model",
        lambda: qr.evaluate(model, task): "needs its tokenizer",
        lambda: qr.evaluate(model.bert, task, tokenizer=given["tokenizer"]): "no trained head",
        lambda: qr.run(task, model=model): "needs its tokenizer",
        lambda: qr.run(task, model=dense, tokenizer=given["tokenizer"]): "goes with a model in memory",
        lambda: qr.SparsityCallback(0.5, "sparsegpt"): "use qr.prune",
        lambda: qr.SparsityCallback(): "Give a sparsity",
    }.items():
        with pytest.raises(qr.InputError, match=words):
            call()
    assert state(model) == before and not list(Path().iterdir())


def stock_trainer(model, callback, **settings):
    rows = [toy_tokenizer()(text) | {"labels": int("good" in text)} for text in toy_texts(32)]
    settings = {"max_steps": 12, "learning_rate": 1e-2, "save_steps": 3, "disable_tqdm": True} | settings
    arguments = TrainingArguments("trainer", use_cpu=True, **settings)
    return Trainer(model, arguments, None, rows, rows, toy_tokenizer(), callbacks=[callback])


@pytest.mark.parametrize("method", ["gradual", "static", "rigl"])
def test_the_callback_prunes_under_the_stock_trainer_and_resumes_to_the_same_weights(method):
    def train(checkpoint):
        model = toy_model(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        stock_trainer(model, qr.SparsityCallback(0.75, method, prune_every=2)).train(checkpoint)
        return model

    whole, resumed = train(None), train("trainer/checkpoint-3")
    assert share(zeros(whole)) == 0.75
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_the_best_checkpoint_has_the_final_sparsity():
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "metric_for_best_model": "early"}
    trainer = stock_trainer(model := toy_model(), callback := qr.SparsityCallback(0.9), **best)
    trainer.compute_metrics = lambda _: {"early": -trainer.state.global_step}
    trainer.train()
    assert trainer.state.best_global_step == 9 and share(zeros(model)) == callback.sparsity == pytest.approx(0.9, 1e-3)


def test_the_callback_takes_any_module():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.layers = nn.EmbeddingBag(160, 8), nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2))

        def forward(self, input_ids, labels, **_):
            return {"loss": nn.functional.cross_entropy(self.layers(self.words(input_ids)), labels)}

    trainer = stock_trainer(model := Plain(), qr.SparsityCallback(0.5), logging_steps=4, save_strategy="no")
    trainer.train()
    logged = [entry["sparsity"] for entry in trainer.state.log_history]
    assert share(zeros(model)) == logged[-1] == 0.5 > logged[0] > 0 and np.all(model.words.weight.tolist())


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_a_decoders_classifier_in_memory_is_a_stock_class(architecture):
    model = toy_model(architecture, num_key_value_heads=2)
    assert qr.quantize(model, "nf4", tokenizer=toy_decoder_tokenizer()).outputs(TEXTS).shape == (4, 2)


def test_quantize_replaces_neither_its_source_nor_a_users_files(dense):
    shutil.copytree(dense.path / "dense", "mine")
    with pytest.raises(qr.InputError, match="holds the model that is to be quantized"):
        qr.quantize("mine", "nf4", out="mine", overwrite=True)
    Path("mine/notes.txt").touch()
    with pytest.raises(qr.InputError, match="is not empty. Choose"):
        qr.quantize(dense, "nf4", out="mine", overwrite=True)


@pytest.mark.parametrize("method", ["gradual", "static"])
def test_the_callback_resumes_an_adapter_with_its_zeros(method):
    def train(checkpoint):
        torch.manual_seed(0)
        base = toy_model(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "dense"]))
        stock_trainer(model, qr.SparsityCallback(0.75, method, prune_every=2)).train(checkpoint)
        return model.merge_and_unload()

    whole, resumed = train(None), train("trainer/checkpoint-9")
    assert share(zeros(resumed)) == 0.75
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_static_reaches_its_target_from_a_pruned_model():
    stock_trainer(model := qr.prune(toy_model(), 0.5), qr.SparsityCallback(0.55, "static"), max_steps=1).train()
    assert share(zeros(model)) == pytest.approx(0.55, abs=1e-3)


def test_what_cannot_be_saved_is_refused_by_name(task, dense, given):
    with pytest.raises(qr.InputError, match="quantized already"):
        qr.run(task, model=qr.load(dense, "nf4").model, tokenizer=given["tokenizer"])
    given["model"].add_adapter(LoraConfig(target_modules=["query"]))
    with pytest.raises(qr.InputError, match="PeftModel"):
        qr.quantize(**given)
