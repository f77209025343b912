"""The model and the head that a run starts from, its cheap rivals, and where it is wrong."""

import json
import random
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from helpers import TEXTS, assert_same_weights, counting_steps, interrupted_after, page, spec_for
from scipy.special import softmax
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qresearch as qr
from qresearch.config.parameters import DEFAULT_MODEL
from qresearch.data.task import labels_of
from qresearch.models.toys import save_toy
from qresearch.runs import choice

pytestmark = pytest.mark.slow


def stock_logits(folder, *texts):
    batch = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    return AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits.detach().numpy()


def start_of(run):
    return run.result["training"]["evaluations"][0]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = Path(save_toy(tmp_path_factory.mktemp("embedder")))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    return str(folder)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Nine rows in ten are `common`. Of those that say bad, a third are `rare`."""
    chance, rows = random.Random(0), []
    for index in range(600):
        word = "bad" if index % 10 < 3 else "good"
        rows.append({"text": f"{word} {chance.randrange(10**6)} {word}", "label": "common" if index % 10 else "rare"})
    pd.DataFrame(rows).to_csv(path := tmp_path_factory.mktemp("data") / "noisy.csv", index=False)
    return path


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_an_embedder_starts_fitted_and_a_ruinous_rate_cannot_spoil_it(quick, embedder, method):
    run = qr.run(**quick | {"model": embedder, "method": method, "lr": 1, "epochs": 1})
    assert "[CLS] pooling" in start_of(run)["start"] and run.result["training"]["best_step"] == 0
    assert all(found["metrics"]["accuracy"] >= 0.9 for found in run.result["variants"].values())
    np.testing.assert_allclose(stock_logits(run.path / "dense", TEXTS), qr.load(run).outputs(TEXTS), atol=1e-3)
    assert "the start was kept" in page(run)


@pytest.mark.parametrize("family", ["distilbert", "gpt2", "camembert"])
def test_any_architecture_starts_with_a_fitted_head(quick, toys, family):
    run = qr.run(**quick | {"model": toys(family), "max_steps": 1})
    assert start_of(run)["step"] == 0 and start_of(run)["metrics"]["accuracy"] >= 0.8


def test_a_regression_starts_fitted_in_the_labels_own_units(quick, reviews):
    rows = pd.read_csv(reviews).assign(label=lambda rows: 1000.5 + 50 * (rows.label == "positive"))
    run = qr.run(**quick | {"task": rows, "max_steps": 1})
    assert start_of(run)["metrics"]["loss"] < 25**2 * 0.8
    assert run.errors().error.abs().is_monotonic_decreasing
    with pytest.raises(qr.InputError, match="per_class is for classification"):
        run.per_class()
    with pytest.raises(qr.InputError, match="top_k is for classification"):
        qr.load(run).predict_details(TEXTS, top_k=2)


def test_an_entailment_head_is_mapped_by_name(quick, toys, reviews):
    names = {0: "contradiction", 1: "entailment", 2: "neutral"}
    model = toys(head="classifier", id2label=names, initializer_range=0.5)
    rows = pd.read_csv(reviews).assign(text_pair="the was")
    logits = stock_logits(model, list(rows.text), list(rows.text_pair))
    stock = AutoModelForSequenceClassification.from_pretrained(model)
    stock.classifier.bias.data[1] -= np.median(margins := logits[:, 1] - np.logaddexp(logits[:, 0], logits[:, 2]))
    stock.save_pretrained(shutil.copytree(model, "balanced"))
    rows["label"] = np.where(margins > np.median(margins), "entailment", "not_entailment")
    run = qr.run(**quick | {"task": rows, "model": "balanced", "max_steps": 1})
    assert "own head" in start_of(run)["start"] and start_of(run)["metrics"]["accuracy"] >= 0.85


def test_an_interrupted_fitted_start_ends_with_the_same_weights(quick, embedder, noisy):
    parameters = quick | {
        "task": noisy,
        "model": embedder,
        "select_by": "loss",
        "lr": 1e-3,
        "class_weights": "balanced",
    }
    with interrupted_after(35):
        qr.run(**parameters, out="broken")
    resumed, whole = qr.run(**parameters, out="broken"), qr.run(**parameters, out="whole")
    assert resumed.result["training"]["resumed_from_step"] == 30
    scores = [[entry["metrics"] for entry in run.result["training"]["evaluations"]] for run in (resumed, whole)]
    assert scores[0] == scores[1] and len(scores[0]) == 4
    assert_same_weights(resumed, whole)


def test_patience_stops_a_run_and_frozen_layers_stay(quick, noisy):
    parameters = {"task": noisy, "epochs": 30, "patience": 1, "freeze_layers": 1, "head_start": "random"}
    run = qr.run(**quick | parameters)
    assert run.result["training"]["best_step"] + 30 == run.result["training"]["steps"] < 900
    before = AutoModelForSequenceClassification.from_pretrained(quick["model"]).bert.state_dict()
    moved = [
        name for name, value in qr.load(run).model.bert.state_dict().items() if not torch.equal(value, before[name])
    ]
    assert {name.removeprefix("encoder.layer.").split(".")[0] for name in moved} == {"1", "pooler"}


def test_new_tokens_are_learnt_under_frozen_layers(quick):
    rows = pd.read_csv(quick["task"]).replace({"good": "<a>", "bad": "<b>"}, regex=True)
    run = qr.run(**quick | {"task": rows, "new_tokens": ["<a>", "<b>"], "freeze_layers": 1, "epochs": 6})
    assert run.result["variants"]["dense"]["metrics"]["accuracy"] >= 0.9


def test_a_rival_that_beats_only_the_pruned_model_is_named(quick):
    run = qr.run(
        **quick | {"sparsity": 0.999, "prune_embeddings": True, "prune_end": 0.2, "epochs": 4}, pruning="gradual"
    )
    assert run.result["baseline"]["metrics"]["accuracy"] == 1 and "does better than sparse" in repr(run)


def test_shots_sample_each_class_by_seed_and_take_a_small_one_whole(quick, reviews, caplog):
    rows = pd.read_csv(reviews)
    splits = {"train": pd.concat([rows[:100], pd.DataFrame([{"text": "was", "label": "odd"}])])}
    splits |= {"dev": rows[100:150], "test": rows[150:]}
    first, second = (spec_for(splits, model=quick["model"], shots=4, seed=seed).data.splits for seed in (0, 1))
    assert np.bincount(labels_of(first.train)).tolist() == [4, 1, 4] and first.train["text"] != second.train["text"]
    run = qr.run(**quick | {"task": splits, "shots": 4})
    assert run.result["data"]["rows"] == {"train": 9, "selection": 50, "test": 50}
    assert "taken whole: 'odd (1)'" in page(run) and "taken whole" in caplog.text
    assert run.per_class().set_index("label").support.odd == 0


def test_class_weights_find_the_rare_class(quick, noisy):
    def recall(**more):
        run = qr.run(**quick | {"task": noisy, "epochs": 1, "lr": 1e-3} | more)
        return run.per_class().set_index("label").recall.rare

    assert recall() < 0.4 < 0.8 < min(recall(class_weights="balanced"), recall(class_weights={"Rare": 9}))
    forms = ({"a,b": 2, "c": 1}, '{"c": 1, "a,b": 2}', ["a,b=2", "c=1.0"])
    assert {qr.Config(class_weights=form).class_weights for form in forms} == {("a,b=2.0", "c=1.0")}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"class_weights": {"neutral": 2}}, "'neutral', which is no label. Choose from 'negative', 'positive'"),
        ({"class_weights": {"negative": -1}}, "numbers above 0"),
        ({"select_by": "micro_f1"}, "Choose from 'accuracy', 'f1', 'macro_f1'"),
        ({"shots": 0}, "shots must be a whole number"),
        ({"shots": 2, "objective": "mlm"}, "shots is for classification"),
        ({"freeze_layers": 3}, "has 2 layers"),
        ({"model": "auto", "method": "none"}, "by fine-tuning them"),
    ],
)
def test_bad_input_is_refused_before_any_work(quick, parameters, message):
    with pytest.raises(qr.InputError, match=message):
        qr.run(**quick | parameters, out="run")
    assert not Path("run").exists()


def test_errors_probabilities_and_references(quick, noisy):
    parameters = quick | {"task": noisy, "head_start": "random", "class_weights": {"rare": 40}, "epochs": 2}
    run, raw = qr.run(**parameters), qr.run(**parameters, temperature_scaling=False)
    model, errors, texts = qr.load(run), run.errors("dense"), ["good 1 good", "bad 1 bad"]
    assert len(errors) == round(60 * (1 - run.result["variants"]["dense"]["metrics"]["accuracy"])) > 0
    assert errors.probability.is_monotonic_decreasing and model.predict(errors.text) == list(errors.prediction)
    assert (errors.label == pd.read_csv(noisy).set_index("text").label[errors.text].values).all()
    assert run.per_class().f1.mean() == pytest.approx(run.result["variants"]["dense"]["metrics"]["macro_f1"])

    logits = stock_logits(run.path / "dense", texts)
    assert abs(np.log(run.result["temperature"])) > 0.1
    np.testing.assert_allclose(logits * run.result["temperature"], qr.load(raw).outputs(texts), atol=1e-4)
    for row, expected in zip(model.predict_details(texts, top_k=5), softmax(logits, axis=1), strict=True):
        assert row["top"][0] == (row["prediction"], row["probability"])
        assert [share for _, share in row["top"]] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
    with pytest.raises(qr.InputError, match="top_k must be"):
        model.predict_details(texts, top_k=0)

    assert list(run.result["references"]) == ["majority", "tfidf", "frozen"]
    assert run.result["references"]["majority"]["metrics"]["accuracy"] == 0.9
    assert "A cheaper model does better" in page(run) and "calibration error" in page(run)


def test_many_classes_are_shown_as_confused_pairs(quick):
    rows = pd.DataFrame(
        {"text": [f"{row} was" for row in range(750)], "label": [f"<c{row % 25}>" for row in range(750)]}
    )
    text = page(qr.run(**quick | {"task": rows, "max_steps": 1}))
    assert "most confused pairs" in text and "<c" in text


def test_no_rival_is_said_to_win_when_none_does(dense):
    assert "TF-IDF with a linear model" in page(dense) and "A cheaper model" not in page(dense)


def test_auto_trains_the_best_of_its_trials_and_repeats_none(quick, toys):
    blind, able = toys(initializer_range=1e-9), toys()
    with (
        patch.multiple(choice, DEFAULT_MODEL=blind),
        patch.dict(choice.ALTERNATIVES, {blind: (able,)}),
        patch.dict(choice.MEGABYTES, {blind: 1, able: 1}),
    ):
        parameters = quick | {"model": "auto", "lr": 1e-5, "epochs": 1}
        run = qr.run(**parameters)
        assert run.result["config"]["model"] == able and "in short trials" in page(run)
        assert [trial["model"] for trial in run.result["choice"]["trials"]] == [blind, able]
        with counting_steps() as steps:
            assert qr.run(**parameters) == run
            with patch("qresearch.runs.auto._trial", side_effect=AssertionError):
                assert qr.run(**parameters, out=run.path).path == run.path
        assert not steps


def test_a_default_is_said_first_and_never_replaced(reviews, capfd):
    pairs = pd.read_csv(reviews).assign(text_pair="The film was shown in the evening.")
    with (
        patch("qresearch.models.source.cached_file", side_effect=OSError("no route")) as fetched,
        pytest.raises(qr.InputError, match=choice.PAIR_MODEL),
    ):
        qr.run(pairs)
    assert f"{choice.PAIR_MODEL} (328 MB), since the rows are pairs" in capfd.readouterr().err
    assert {call.args[0] for call in fetched.call_args_list} == {choice.PAIR_MODEL}


def test_real_rows_get_the_model_for_their_language(real_data):
    def model(task):
        return choice.default_model(qr.load_task(task, data=real_data), qr.Config()).model

    for language in ("deu_Latn", "rus_Cyrl", "arb_Arab", "zho_Hans", "tha_Thai"):
        assert model(real_data / "sib200" / language) == choice.MULTILINGUAL_MODEL
    assert {model(task) for task in (real_data / "sib200/eng_Latn", "snips", "nlu", "banking77")} == {DEFAULT_MODEL}
    assert model("rte") == choice.PAIR_MODEL


def test_a_first_release_run_keeps_its_defaults_only_where_out_names_it():
    shutil.copytree(ROOT / "tests/stored/format-1", ".", dirs_exist_ok=True)
    calls, before = json.loads(Path("expected.json").read_text())["calls"], Path("run/result.json").read_bytes()
    assert spec_for(**calls["run"], out="run").config.head_start == "random"
    new = qr.run(**calls["run"] | {"quantize": []})
    assert new.result["config"]["head_start"] == "fitted" and Path("run/result.json").read_bytes() == before
    assert "text" in qr.open_run("run").errors() and qr.open_run("run").per_class().support.sum() > 0
