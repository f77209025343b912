"""Runs with few labelled rows or none: cross-validation, the frozen model, and `labels=`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import counting_steps, spec_for
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qresearch as qr
from qresearch.config.parameters import parse_value
from qresearch.models.toys import save_toy
from qresearch.studies.shrink import baseline_spec

BRIEF = {"sparsity_curve": (), "quantize": "none"}
NAMES = ["good", "bad"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    (folder / "modules.json").write_text("[]")
    return save_toy(folder)


def rows(count, labelled=None):
    """Each text repeats its label, among words of one letter."""
    rng = np.random.default_rng(0)
    labels = [NAMES[row % 2] for row in range(count)]
    texts = [" ".join([*[label] * 4, *rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 6)]) for label in labels]
    if labelled is not None:
        labels[labelled:] = [""] * (count - labelled)
    return pd.DataFrame({"text": texts, "label": labels})


@pytest.mark.slow
def test_the_frozen_model_ships_as_a_stock_classifier_and_abstains(embedder):
    run = qr.run(rows(200), model=embedder, min_precision=0.9, sparsity_curve=(), quantize=["int8", "native"])
    record, texts = run.record, rows(20).text.tolist()
    assert record.training.frozen and not record.training.steps and not record.failed
    assert record.data.rows == {"train": 180, "test": 20}
    assert record.references["frozen"].metrics["accuracy"] == record.variants["dense"].metrics["accuracy"] == 1
    assert record.variants["int8"].abstention.held_out_rows == 180
    assert "Cross-validation on 180 training rows" in Path(run.report().save()).read_text()
    assert "trained on 20 of the 20 validation rows" in spec_for(rows(200), model=run.path).cautions[-1]
    stock = AutoModelForSequenceClassification.from_pretrained(run.path / "dense")
    with torch.no_grad():
        logits = stock(**AutoTokenizer.from_pretrained(run.path / "dense")(texts, return_tensors="pt")).logits
    np.testing.assert_allclose(qr.load(run).outputs(texts), logits, atol=1e-3)
    for variant in ("int8", "native"):
        assert qr.load(run, variant).outputs(texts).argmax(1).tolist() == logits.argmax(1).tolist()


@pytest.mark.slow
def test_fine_tuning_ships_where_it_wins(embedder):
    """One letter decides the label, and in the mean of 30 it is lost."""
    rng = np.random.default_rng(0)
    letters = rng.choice(list("abcdefghijklmnopqrstuvwxy0123456789"), (300, 30))
    letters[np.arange(0, 300, 2), rng.integers(30, size=150)] = "z"
    table = pd.DataFrame({"text": list(map(" ".join, letters)), "label": [1, 0] * 150})
    run = qr.run(table, model=embedder, folds=2, epochs=8, lr=5e-3, **BRIEF)
    training = run.record.training
    assert training.cross_validation.candidates[0].name == "the fine-tuned model" and not training.frozen
    assert training.steps == 8 * np.ceil(run.record.data.rows["train"] / 16) and not training.evaluations
    assert run.record.references["frozen"].difference.value < 0
    assert "chose the fine-tuned model" in Path(run.report().save()).read_text()


@pytest.mark.slow
def test_names_alone_give_a_model_and_no_accuracy(embedder, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(rows(120).text))
    with counting_steps() as steps:
        run = qr.run(labels=NAMES, unlabelled=tmp_path / "texts.txt", model=embedder, **BRIEF)
    assert not steps and run.record.metric == "agreement" and not run.record.references
    assert all("accuracy" not in variant.metrics for variant in run.record.variants.values())
    for page in (Path(run.report().save()), run.path / "README.md"):
        assert "Accuracy is unknown" in page.read_text()
    assert qr.evaluate(run, rows(200)[120:]).metrics["accuracy"] > 0.95
    assert qr.run(**json.loads((run.path / "result.json").read_text())["config"]).path == run.path
    with pytest.raises(qr.InputError, match="suspect_labels is for"):
        run.suspect_labels()
    with pytest.raises(qr.InputError, match="rows with real labels"):
        qr.run(tmp_path / "texts.txt", labels=NAMES, model=embedder, min_precision=0.9)


@pytest.mark.slow
def test_what_is_asked_for_is_trained_on_the_models_labels(embedder):
    run = qr.run(rows(120, labelled=0), labels=NAMES, model=embedder, max_steps=3, **BRIEF)
    assert (run.record.training.steps, run.record.temperature) == (3, None)
    assert (
        qr.load_task(run.record.config["task"], labels=NAMES).splits == {}
    )  # No model's label is stored as a real one.


@pytest.mark.slow
def test_one_row_of_each_class_is_enough(embedder):
    run = qr.run({"train": rows(100, labelled=2), "test": rows(140)[100:]}, labels=NAMES, model=embedder, **BRIEF)
    assert run.record.data.model_labelled == ["dev"] and run.record.data.rows["train"] == 2
    assert run.record.main_variant.metrics["accuracy"] > 0.95 and "unlabelled" in run.record.training.frozen
    assert spec_for({"train": rows(2), "test": rows(40)[2:]}, model=embedder).data.splits.validation is None


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["regression", "multilabel"])
def test_other_labels_are_cross_validated_too(embedder, objective):
    table = rows(100)
    table["label"] = table.label.map(
        {"good": 0.5, "bad": 2.5} if objective == "regression" else {"good": "a;b", "bad": "b;c"}
    )
    run = qr.run(table, objective=objective, model=embedder, folds=2, max_steps=2, **BRIEF)
    assert run.record.training.frozen and run.record.main_variant.metrics[run.record.metric] > 0.8


@pytest.mark.parametrize(
    ("given", "parsed"),
    [
        ("yes, no", ("yes", "no")),
        ('{"no": "not now, thanks", "01": "code"}', {"no": "not now, thanks", "01": "code"}),
        ("['a, b', 'c']", ("a, b", "c")),
        (np.array(["a", "b"]), ("a", "b")),
        (Path("names.txt"), "names.txt"),
    ],
)
def test_labels_mean_the_same_as_text(given, parsed):
    assert parse_value("labels", given) == parsed


def test_shrink_cross_validates_its_baseline_and_keeps_a_validation_set(embedder):
    spec = baseline_spec(rows(200), {"model": embedder})
    assert (spec.config.folds, len(spec.data.splits.validation)) == (3, 20)
    spec = baseline_spec(rows(200, labelled=4), {"model": embedder, "labels": NAMES})
    assert (spec.config.folds, len(spec.data.splits.train), spec.data.metric) == (3, 4, "agreement")


def test_a_stored_run_with_few_rows_answers_as_it_did_and_its_call_returns_it():
    shutil.copytree(Path(__file__).parent / "stored/few-rows", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    stored = Path("run/result.json").read_text()
    run = qr.run(**expected["call"])
    assert Path("run/result.json").read_text() == stored
    np.testing.assert_allclose(qr.load(run).outputs(expected["texts"]), expected["outputs"], atol=2e-3)
    assert "Cross-validation in 3 folds" in run.report().save().read_text()
