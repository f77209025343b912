"""No wrong answer in silence: threads, others' checkpoints, checked variants, sizes, and the caller's process."""

import json
import logging
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from helpers import TEXTS, counting_steps, interrupted_after, page, write_lines
from huggingface_hub import ModelCard
from packaging.specifiers import SpecifierSet
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, T5Config, T5ForConditionalGeneration

import qresearch as qr
from qresearch.config.checksums import seal
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.tokens import ragged
from qresearch.models.toys import toy_model, toy_texts, toy_tokenizer
from qresearch.objectives.kg.reader import GraphReader, branched

pytestmark = pytest.mark.slow

LABELS = {0: "negative", 1: "positive"}


def stock_logits(folder, texts, model=None):
    model = (model or AutoModelForSequenceClassification.from_pretrained(folder)).eval()
    return model(**AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")).logits.detach()


def edited(folder, **fields):
    copy = Path(shutil.copytree(folder, f"edited-{len(list(Path().glob('edited-*')))}"))
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | fields))
    return copy


def assert_same_under_threads(call, inputs):
    alone, level = [call(each) for each in inputs], logging.getLogger("transformers").level
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, inputs)) == alone
    assert logging.getLogger("transformers").level == level


@pytest.mark.parametrize("variant", ["dense", "bnb8", "nf4", "int8", "int4"])
def test_a_classifier_answers_alike_under_threads(dense, variant):
    model = qr.load(dense, variant)
    assert_same_under_threads(model.predict_details, [toy_texts(1 + seed % 3, seed) for seed in range(120)])


def test_an_adapter_and_a_span_finder_answer_alike_under_threads(questions):
    run = qr.run(**questions | {"max_steps": 3, "method": "lora", "quantize": "int8"})
    asked = [[{"question": "was", "context": text}] for text in toy_texts(60)]
    for variant in run.result["variants"]:
        assert_same_under_threads(qr.load(run, variant).predict_details, asked)


@pytest.mark.parametrize(("head", "dora"), [("classifier", False), (None, True)])
def test_a_peft_adapter_is_its_base_with_the_adapter(quick, toys, head, dora):
    base = shutil.copytree(toys(head=head) if head else toys(), "models/base")
    settings = LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False, use_dora=dora)
    tuned = get_peft_model(AutoModelForSequenceClassification.from_pretrained(base), settings)
    tuned.save_pretrained("models/tuned")
    rows = pd.read_csv(quick["task"]).assign(label=lambda rows: 1 * (rows.label == "positive"))
    run = qr.run(**quick | {"task": rows, "model": "models/tuned", "method": "none"})
    np.testing.assert_allclose(qr.load(run).outputs(TEXTS), stock_logits(base, TEXTS, tuned), atol=1e-5)
    again = qr.run(**quick | {"task": rows, "model": "models/tuned", "method": "lora", "max_steps": 2})
    np.testing.assert_allclose(*(qr.load(again, name).outputs(TEXTS) for name in ("adapter", "dense")), atol=1e-4)
    with pytest.raises(qr.InputError, match="matched by name"):
        qr.run(**quick | {"model": "models/tuned", "method": "none"})


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_tokens_without_embeddings_are_added_or_refused(quick, toys, family):
    folder = edited(toys(family, head="classifier", id2label=LABELS), pad_token_id=None)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"word{number}" for number in range(160 - len(tokenizer))] + ["kettle"])
    tokenizer.add_special_tokens({"pad_token": "<fill>"})
    tokenizer.save_pretrained(folder)
    with pytest.raises(qr.InputError, match="no embeddings for: 'kettle', '<fill>'"):
        qr.run(**quick | {"model": folder, "method": "none"})
    with pytest.raises(qr.InputError, match="embeddings for only 160"):
        qr.load(folder).predict(["kettle"])
    run, texts = qr.run(**quick | {"model": folder, "max_steps": 2, "quantize": "int8"}), ["kettle", "the good kettle"]
    assert "They were added" in page(run) and not run.result["failed"]
    np.testing.assert_allclose(qr.load(run).outputs(texts), stock_logits(run.path / "dense", texts), atol=1e-4)


def test_a_multi_label_head_never_meets_a_softmax(quick, toys):
    folder = edited(toys(head="classifier", id2label=LABELS), problem_type="multi_label_classification")
    for use in ({"model": folder, "method": "none"}, {"teacher": folder}):
        with pytest.raises(qr.InputError, match="problem_type"):
            qr.run(**quick | use)
    above_half = stock_logits(folder, TEXTS) > 0
    assert qr.load(folder).predict(TEXTS) == [[LABELS[at] for at in np.flatnonzero(row)] for row in above_half]


def test_unusual_attention_is_honoured_or_refused(quick, toys, corpus):
    folder = edited(toys("llama", head="classifier", id2label=LABELS), is_causal=False)
    np.testing.assert_allclose(qr.load(folder).outputs(TEXTS), stock_logits(folder, TEXTS), atol=1e-5)
    np.testing.assert_allclose(qr.quantize(folder, "int8").outputs(TEXTS), stock_logits(folder, TEXTS), atol=0.03)
    with pytest.raises(qr.InputError, match="is_causal=False"):
        qr.run(**corpus, model=edited(toys("llama", head="causal"), is_causal=False), objective="clm")
    T5ForConditionalGeneration(T5Config(vocab_size=160, d_model=8, d_ff=8, num_layers=1)).save_pretrained("wrapper")
    with pytest.raises(qr.InputError, match="is a T5ForConditionalGeneration"):
        qr.run(**corpus, model="wrapper", objective="clm")


def test_a_decoder_reads_the_same_token_everywhere(quick, toys):
    folder = edited(toys("gpt2", head="causal"), pad_token_id=None)
    AutoTokenizer.from_pretrained(folder, padding_side="left").save_pretrained(folder)
    rows = pd.read_csv(quick["task"]).assign(text=lambda rows: rows.text + "<end>")
    run = qr.run(**quick | {"task": rows, "model": folder, "quantize": "int8"})
    texts = ["good<end>", "the bad<end><end>", "was<end>good", "<end>", "the the the bad"]
    stock = stock_logits(run.path / "dense", texts)
    np.testing.assert_allclose(qr.load(run).outputs(texts), stock, atol=1e-4)
    assert run.result["variants"]["dense"]["metrics"]["accuracy"] >= 0.9
    graph, batch = qr.load(run, "int8"), qr.load(run).tokenizer(texts, padding=True, return_tensors="np")
    alone = graph.model.run(None, {name: batch[name] for name in ("input_ids", "attention_mask")})[0]
    np.testing.assert_allclose(alone, graph.outputs(texts), atol=0.02)
    np.testing.assert_allclose(alone, stock, atol=0.1 * float(stock.abs().max()))


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_graph_candidates_keep_to_a_sliding_window(family):
    model = toy_model(family, head="causal", sliding_window=3, num_key_value_heads=2).eval()
    reader, prompt, answers = GraphReader(model, torch.nn.Identity(), 2), [5, 6, 7, 8, 9, 10], [[11, 12, 13], [14]]
    with patch.object(GraphReader, "_embedded", lambda _, given: model.get_input_embeddings()(given["input_ids"])):
        (found,) = reader.outputs(ragged([branched({"input_ids": prompt}, answers)]))
    for answer, ours in zip(answers, found, strict=True):
        logs = model(torch.tensor([prompt + answer])).logits[0, 5:-1].log_softmax(-1)
        assert ours.item() == pytest.approx(logs[range(len(answer)), answer].sum().item(), abs=1e-4)


def test_a_wrong_graph_is_never_a_row_in_the_table(quick):
    wrong = replace(ARCHITECTURES["bert"], classifier=("bert.pooler.dense", "Softsign", "classifier"))
    with patch.dict(ARCHITECTURES, bert=wrong):
        run = qr.run(**quick | {"quantize": "int8", "max_steps": 1})
    assert list(run.result["variants"]) == ["dense"] and "does not compute" in run.result["failed"]["int8"]
    assert not (run.path / "int8").exists()


def test_a_wrong_padding_free_path_stops_the_run_before_training(quick):
    with (
        patch("qresearch.models.attention._attend", lambda query, key, value, *_: value[:, :, : query.shape[2]]),
        counting_steps() as steps,
        pytest.raises(qr.InputError, match="padding-free path does not compute.*packing=False"),
    ):
        qr.run(**quick)
    assert not steps


def test_a_file_that_differs_from_the_trained_model_is_an_error(quick):
    with patch("qresearch.models.loading.compact_folder"), patch("qresearch.runs.variants.save_model") as save:
        save.side_effect = lambda folder, *_, **__: (
            toy_model(id2label=LABELS).save_pretrained(folder),
            toy_tokenizer().save_pretrained(folder),
        )
        with pytest.raises(qr.InputError, match="The saved dense does not compute"):
            qr.run(**quick | {"max_steps": 1})


def test_unreadable_text_is_said_before_training(quick, caplog, dense):
    rows = pd.read_csv(quick["task"]).assign(text=lambda rows: rows.text + " สินค้า ดีมาก พัสดุ")
    with interrupted_after(0):
        qr.run(**quick | {"task": rows})
    assert "% of the tokens are unknown" in caplog.text
    assert "Try a multilingual model" in " ".join(qr.run(**quick | {"task": rows, "max_steps": 1}).result["notes"])
    assert "unknown" not in " ".join(dense.result["notes"])


def test_sizes_count_every_file_and_the_checkpoint_as_it_came(quick, toys):
    folder = edited(toys(head="classifier", id2label=LABELS))
    AutoModelForSequenceClassification.from_pretrained(folder).half().save_pretrained(folder)
    run, came = qr.run(**quick | {"model": folder, "method": "none", "quantize": "int8"}), folder / "model.safetensors"
    for name, found in run.result["variants"].items():
        helpers = ("README.md", "predict.py", "serve.py", "Dockerfile")
        files = [file for file in (run.path / name).iterdir() if file.name not in helpers]
        (run.path / name / "optimizer.pt").write_bytes(b"state")
        assert qr.load(run, name).ship_bytes() == found["ship_bytes"]
        assert found["ship_bytes"] == sum(file.stat().st_size for file in files) > found["bytes"]
    small, dense = run.result["variants"]["int8"], run.result["variants"]["dense"]
    assert f"int8 has {small['ship_bytes'] / dense['ship_bytes']:.0%} of its size" in repr(run)
    assert "of float16" in repr(run) and f"int8 has {small['bytes'] / came.stat().st_size:.0%}." in repr(run)


def test_a_call_leaves_the_process_as_it_found_it(quick):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in ("ORT_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION")
        }
        return generators, environment, torch.get_num_threads(), logging.getLogger("transformers").level

    with patch.dict(os.environ), patch("qresearch.models.hardware.cpu_count", return_value=1):
        os.environ.pop("OMP_NUM_THREADS")
        threads = torch.get_num_threads()
        torch.set_num_threads(2)
        try:
            before = state()
            run = qr.run(**quick | {"method": "lora", "max_steps": 2, "precision": "bf16"})
            qr.load(run, "adapter").predict(TEXTS)
            qr.range_test(quick["task"], model=quick["model"], steps=10)
            assert state() == before and run.result["environment"]["threads"] == 1
        finally:
            torch.set_num_threads(threads)


def test_a_deleted_variant_is_said_to_be_missing_and_is_made_again(quick):
    call = quick | {"max_steps": 3, "quantize": ["int8", "nf4"], "sparsity": 0.5, "pruning": "magnitude", "out": "run"}
    first, kept = qr.run(**call), Path("run/nf4/model.safetensors").stat().st_mtime_ns
    expected = {name: qr.load("run", name).outputs(TEXTS) for name in ("int8", "sparse")}
    for name, asked in (("int8", "int8"), ("sparse", None)):
        shutil.rmtree(Path("run", name))
        with pytest.raises(qr.InputError, match=f"{name} is missing"):
            qr.load("run", asked)
        with counting_steps() as steps:
            assert list(qr.run(**call).result["variants"]) == list(first.result["variants"])
        assert np.array_equal(qr.load("run", name).outputs(TEXTS), expected[name])
        assert name == "sparse" or (not steps and Path("run/nf4/model.safetensors").stat().st_mtime_ns == kept)


def test_loading_and_returning_a_run_write_nothing_in_it(dense, quick):
    def listed():
        return {path: path.stat().st_mtime_ns for path in [dense.path, *dense.path.rglob("*")]}

    before = listed()
    for variant in dense.result["variants"]:
        qr.load(dense, variant).predict(TEXTS)
    assert qr.run(**dense.result["config"]) == dense and listed() == before


def test_every_spelling_of_a_path_is_one_run(quick):
    shutil.copy(quick["task"], "a.csv")
    call = quick | {"max_steps": 1}
    with patch("qresearch.runs.store.task_name", return_value="as typed"):
        stored = qr.run(**call | {"task": "./a.csv"}).path
    for seed in (0, 1):
        paths = {qr.run(**call | {"task": name, "seed": seed}).path for name in (Path("a.csv").resolve(), "a.csv")}
        assert len(paths) == 1 and (stored in paths) == (seed == 0)


def test_half_an_emoji_is_predicted_and_refused_in_training(dense, toys, plain):
    for variant in ("dense", "int8"):
        model = qr.load(dense, variant)
        assert model.predict_details(["good \ud83d"]) == model.predict_details(["good \ufffd"])
    file = write_lines(Path("cut.jsonl"), [{"text": "good \ud83d", "note": "\udc00"}, {"text": "bad", "note": ""}])
    for out in ("out.csv", "out.jsonl", "out.parquet", "out.xlsx"):
        assert list(qr.predict_file(dense, file, out=out).text) == ["good \ufffd", "bad"]
    turns = [{"role": "user", "content": "hi \ud83d"}, {"role": "assistant", "content": "ho"}]
    for rows in (
        {"messages": turns},
        {"prompt": "a", "completion": "\ud83d"},
        {"question": "a\ud83d", "context": "b", "answer": "b"},
    ):
        with pytest.raises(qr.InputError, match="line 1.*lone surrogate"):
            qr.load_task(write_lines(Path("rows.jsonl"), [rows] * 20))
    with pytest.raises(qr.InputError, match="line 1.*lone surrogate"):
        qr.load_task(file, objective="mlm", text="text")
    assert len(qr.load(toys("llama", head="causal")).predict(["hi \ud83d"])) == 1


def test_an_unreadable_optimizer_state_gets_a_message(quick):
    with interrupted_after(15):
        qr.run(**quick, out="run")
    Path("run/checkpoints/step-10/optimizer.pt").write_bytes(b"from another torch")
    seal(Path("run/checkpoints/step-10"))
    with pytest.raises(qr.InputError, match="optimizer's state in .*step-10 cannot be read"):
        qr.run(**quick, out="run")


def test_a_card_has_the_hubs_metadata(dense, quick):
    card = ModelCard.load(dense.path / "int4/README.md").data
    scores = {found.metric_type: found.metric_value for found in card.eval_results}
    assert (card.pipeline_tag, card.base_model) == ("text-classification", None)
    assert scores == dense.result["variants"]["int4"]["metrics"]
    name = "google/bert_uncased_L-2_H-128_A-2"
    assert ModelCard.load(qr.run(**quick | {"model": name, "max_steps": 1}).path / "README.md").data.base_model == name


def test_every_pin_installs_on_the_oldest_python():
    pins = set((ROOT / "constraints.txt").read_text().lower().replace("_", "-").split())
    pinned = [each for each in distributions() if f"{each.name}=={each.version}".lower().replace("_", "-") in pins]
    too_new = [each.name for each in pinned if "3.11.0" not in SpecifierSet(each.metadata.get("Requires-Python", ""))]
    assert len(pinned) > 100 and not too_new
