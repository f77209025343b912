"""The path from config to result, through the public interface."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TEXTS, assert_same_weights
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qresearch as qr


def test_a_model_learns_and_the_result_has_the_designed_shape(dense):
    result = dense.result
    assert result == json.loads((dense.path / "result.json").read_text())
    assert (result["format"], result["metric"], result["chance"]) == (2, "accuracy", 0.5)
    assert (result["data"]["selected_on"], result["data"]["reported_on"]) == ("dev", "test")
    assert result["variants"]["dense"]["metrics"]["accuracy"] >= 0.95
    assert result["training"]["steps"] == 60 and result["training"]["peak_bytes"] > 0
    assert list(result["variants"]) == ["dense", "bnb8", "nf4", "fp4", "int8", "int4"]
    assert not (dense.path / "checkpoints").exists()
    for name, variant in result["variants"].items():
        assert variant["bytes"] == sum(file.stat().st_size for file in (dense.path / name).glob("model.*"))
        assert variant["interval"][0] <= variant["metrics"]["accuracy"] <= variant["interval"][1]
        assert variant["parameters"] == result["variants"]["dense"]["parameters"]
        assert ("difference" in variant) == (name != "dense")
    assert result["variants"]["nf4"]["bytes"] < result["variants"]["dense"]["bytes"]


@pytest.mark.slow
def test_a_new_process_gets_the_recorded_answers_from_every_variant(dense, quick):
    lora = qr.run(**quick, method="qlora", sparsity=0.5, pruning="magnitude", out="qlora")
    script = """
import json, sys, torch, qresearch as qr
torch.manual_seed(123)
texts = list(qr.load_task(sys.argv[1]).splits["test"]["text"])
runs = map(qr.open_run, sys.argv[2:])
answers = [{name: qr.load(run.path, name).predict_details(texts) for name in run.result["variants"]} for run in runs]
print(json.dumps(answers))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, quick["task"], dense.path, lora.path])
    for run, answers in zip((dense, lora), json.loads(printed), strict=True):
        for name, variant in run.result["variants"].items():
            recorded = run.predictions(name)
            assert answers[name] == [{key: row[key] for key in ("prediction", "probability")} for row in recorded]
            assert np.mean([row["prediction"] == row["label"] for row in recorded]) == variant["metrics"]["accuracy"]


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "albert", "distilbert", "gpt2", "gpt_neox", "llama", "camembert"]
)
def test_stock_transformers_opens_dense_and_agrees(quick, toys, family):
    run = qr.run(**quick | {"model": toys(family), "max_steps": 3, "quantize": "nf4"})
    model = AutoModelForSequenceClassification.from_pretrained(run.path / "dense")
    batch = AutoTokenizer.from_pretrained(run.path / "dense")(TEXTS, padding=True, return_tensors="pt")
    np.testing.assert_allclose(qr.load(run.path).outputs(TEXTS), model(**batch).logits.detach(), atol=1e-5)
    assert model.config.id2label == {0: "negative", 1: "positive"}
    assert run.result["training"]["path"] == ("padded" if family == "camembert" else "padding-free")


def test_the_stored_config_repeats_the_run(quick):
    run = qr.run(**quick)
    assert run.path.parent == Path("runs") and run.path.name.startswith("reviews-")
    assert qr.run(**run.result["config"]) == run
    assert_same_weights(run, qr.run(**run.result["config"] | {"out": "again"}))
    assert not np.array_equal(qr.load(run).outputs(TEXTS), qr.load(qr.run(**quick, seed=1)).outputs(TEXTS))


def test_rows_in_memory_are_kept_so_that_the_run_can_be_repeated(quick):
    run = qr.run(**quick | {"task": pd.read_csv(quick["task"]), "max_steps": 2})
    assert run.result["data"]["fingerprint"] == qr.load_task(quick["task"]).fingerprint
    assert qr.run(**run.result["config"]) == run


def test_regression_answers_in_the_users_units(quick):
    frame = pd.read_csv(quick["task"])
    frame["label"] = np.where(frame["label"] == "positive", 9000.5, 1000.5) + frame.index
    run = qr.run(**quick | {"task": frame, "epochs": 8}, select_by="loss")
    assert run.result["metric"] == "spearman" and run.result["variants"]["dense"]["metrics"]["pearson"] > 0.9
    assert np.median(np.abs(qr.load(run).predict(frame["text"]) - frame["label"])) < 1000
    assert "predicted value" in run.report().save().read_text()


def test_a_finished_model_is_matched_to_the_task_by_label_name(dense, quick):
    folder = qr.export(dense, "swapped")
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    for parameter in model.classifier.parameters():
        parameter.data = parameter.data.flip(0)
    model.config.id2label, model.config.label2id = {0: "POSITIVE", 1: "Negative"}, {"POSITIVE": 0, "Negative": 1}
    model.save_pretrained(folder)
    (folder / "checksums.json").unlink()
    scored = qr.run(**quick | {"model": folder, "method": "none"})
    assert scored.predictions() == dense.predictions() and scored.result["training"]["steps"] == 0

    frame = pd.read_csv(quick["task"]).replace({"positive": "ham", "negative": "spam"})
    with pytest.raises(qr.InputError, match="predicts the labels 'POSITIVE', 'Negative'"):
        qr.run(**quick | {"task": frame, "model": folder, "method": "none"})
    retrained = qr.run(**quick | {"task": frame, "model": folder, "max_steps": 1})
    assert "replaced by a fresh one" in retrained.result["notes"][0]


def test_a_folder_that_holds_something_else_is_refused_and_left_alone(dense, quick, tmp_path):
    before = (dense.path / "result.json").read_bytes()
    with pytest.raises(qr.InputError, match="another config"):
        qr.run(**quick, out=dense.path)
    assert (dense.path / "result.json").read_bytes() == before

    Path("mine").mkdir()
    Path("mine/thesis.tex").write_text("draft")
    with pytest.raises(qr.InputError, match="not a run"):
        qr.run(**quick, out="mine")
    assert [path.name for path in Path("mine").iterdir()] == ["thesis.tex"]


def test_changed_data_is_noticed(quick):
    Path("mine.csv").write_text(quick["task"].read_text())
    qr.run(**quick | {"task": "mine.csv", "max_steps": 1})
    Path("mine.csv").write_text(quick["task"].read_text().replace("good good", "good", 1))
    with pytest.raises(qr.InputError, match="other data"):
        qr.run(**quick | {"task": "mine.csv", "max_steps": 1})


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"task": "rtee"}, "Did you mean 'rte'"),
        ({"task": "bull"}, "your own CSV"),
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"model": "./no/such/model"}, "Cannot open the model"),
        ({"sparsity": 1.5}, "below 1"),
        ({"batch_size": "many"}, "whole number"),
        ({"quantize": ["nf8"]}, "Unknown quantizer 'nf8'. Did you mean 'nf4'"),
        ({"bits": 8}, "bits applies to method='qlora'"),
        ({"method": "none"}, "no trained head"),
        ({"method": "lora", "lora_targets": "qeury"}, "Did you mean 'query'"),
        ({"max_length": 4096}, "positions for only 130"),
        ({"select_by": "pearson"}, "no metric of classification"),
        ({"config": "fast"}, "no config named 'fast'"),
    ],
)
def test_bad_input_is_refused_before_any_work(quick, parameters, message):
    with pytest.raises(qr.InputError, match=message):
        qr.run(**quick | parameters)
    assert not Path("runs").exists()


def test_load_and_predict_name_what_is_wrong(dense):
    with pytest.raises(qr.InputError, match="no variant 'sparse', only 'dense'"):
        qr.load(dense.path, "sparse")
    with pytest.raises(qr.InputError, match="no folder"):
        qr.load("nowhere")
    with pytest.raises(qr.InputError, match="single texts"):
        qr.load(dense.path).predict([("a", "b")])


def test_settings_are_read_and_an_explicit_value_beats_them(quick, monkeypatch):
    ini = f"[DEFAULT]\nmodel = {quick['model']}\nruns = results\nseed = 5\nlimit = 30\n[tiny]\nmax_steps = 1\n"
    Path("settings.ini").write_text(ini + "[tinier]\nextends = tiny\nquantize = none\nsparsity_curve =\n")
    Path("nbs").mkdir()
    monkeypatch.chdir("nbs")
    run = qr.run(quick["task"], config="tinier", seed=6)
    assert run.path.resolve().parent == Path("../results").resolve()
    assert [run.result["config"][name] for name in ("seed", "limit", "max_steps", "quantize")] == [6, 30, 1, []]
    assert run.result["data"]["limited"] and "limited to 30 rows" in run.result["notes"][0]
