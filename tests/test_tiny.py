"""EmbBERT and its kin, through every way of training and shrinking them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TEXTS, assert_same_weights, interrupted_after, page, share, spec_for, zeros

import qresearch as qr
from qresearch.backends.onnx.graph import stored_arrays
from qresearch.backends.pytorch import torch_activations
from qresearch.models.loading import load_model
from qresearch.models.tiny import TINY, tiny_source
from qresearch.objectives.lm.blocks import SentencePairs
from qresearch.runs.teachers import training_rows
from qresearch.training.probes import NextSentence
from reports.tools.tiny import compare_tiny

SMALL = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "kernel_size": 4}


@pytest.fixture(scope="module")
def small(reviews):
    return {"task": reviews, "model": "embbert", "dimensions": SMALL, "epochs": 3, "quantize": [], "sparsity_curve": []}


@pytest.fixture(scope="module")
def embbert(reviews, tmp_path_factory):
    """At its real size."""
    out = tmp_path_factory.mktemp("runs") / "embbert"
    return qr.run(task=reviews, model="embbert", epochs=3, quantize=["int8", "int4"], out=out)


def accuracy(run, variant="dense"):
    return run.result["variants"][variant]["metrics"]["accuracy"]


def test_embbert_learns_and_its_integer_variants_answer_alike(embbert):
    variants, logits = embbert.result["variants"], qr.load(embbert).outputs(TEXTS)
    assert {found["parameters"] for found in variants.values()} == {357_248 + 2 * 129} and accuracy(embbert) == 1
    assert variants["int4"]["bytes"] < 320_000 < variants["int8"]["bytes"] < 500_000
    for name, tolerance in (("int8", 0.05), ("int4", 0.25)):
        assert np.abs(qr.load(embbert, name).outputs(TEXTS) - logits).max() < tolerance * np.abs(logits).max()
        stored = set(stored_arrays(embbert.path / name / "model.onnx"))
        assert {f"embbert.embeddings.tokens.{name}", f"embbert.blocks.0.convolution.{name}"} <= stored


def test_memory_is_counted_measured_and_reported(embbert):
    for name, variant in embbert.result["variants"].items():
        memory = variant["memory"]
        # The peak is in attention: its scores before and after a step, and one or two sets of states.
        scores, states = 4 * 256 * 256, 4 * 256 * 128
        assert 2 * scores + states <= memory["activations"] < 2 * scores + 2.1 * states, name
        assert memory["activations"] <= memory["activations_measured"] < 1.3 * memory["activations"], name
        assert memory["total"] == variant["bytes"] + memory["activations"] and memory["tokens"] == 256
        assert memory["tokenizer"] == (embbert.path / name / "tokenizer.json").stat().st_size
        assert f"{memory['total'] / 1000:,.0f}" in page(embbert)


def test_the_measured_pass_is_what_torchs_allocator_sees():
    model, row = load_model(tiny_source("embbert")), torch.ones(1, 256, dtype=torch.long)
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        model(row)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    assert torch_activations(lambda: model(row))[1] == pytest.approx(peak, rel=0.3)


@pytest.mark.slow
def test_stock_transformers_opens_it_without_qresearch(embbert):
    program = """
import json, sys
sys.modules["qresearch"] = None
from transformers import AutoModelForSequenceClassification, AutoTokenizer
kinds = AutoModelForSequenceClassification, AutoTokenizer
model, tokenizer = (kind.from_pretrained(sys.argv[1], trust_remote_code=True) for kind in kinds)
print(json.dumps(model(**tokenizer(sys.argv[2:], padding=True, return_tensors="pt")).logits.tolist()))
"""
    with patch.dict("os.environ", HF_MODULES_CACHE=str(Path("modules").resolve())):
        printed = subprocess.check_output([sys.executable, "-c", program, embbert.path / "dense", *TEXTS])
    np.testing.assert_allclose(json.loads(printed), qr.load(embbert).outputs(TEXTS), atol=1e-4)


def test_qresearch_never_executes_the_copy_of_the_code(embbert):
    copied = qr.export(embbert, "copied") / "embbert.py"
    copied.write_text(f"{copied.read_text()}\nraise SystemExit('executed')")
    assert qr.load("copied").predict(TEXTS) == qr.load(embbert).predict(TEXTS)


@pytest.mark.parametrize("model", ["nano-embedder", "nano-embedder-conv", "small-bert"])
@pytest.mark.slow
def test_the_other_shapes_learn_a_regression_on_pairs(reviews, model):
    rows = pd.read_csv(reviews)
    pairs = pd.DataFrame(
        {"text": "was", "text_pair": rows.text, "label": (rows.label == "positive") + rows.index / 1e4}
    )
    run = qr.run(task=pairs, model=model, epochs=4, max_length=32, quantize=["int8", "int4"], sparsity_curve=[0.5])
    assert len(run.result["variants"]) == 3
    for variant in run.result["variants"].values():
        assert variant["metrics"]["pearson"] > 0.9 and variant["memory"]["tokens"] == 32


def test_the_tokenizer_sees_only_training_text(small):
    def rows(word):
        return pd.DataFrame({"text": [f"{word} {word} {index}" for index in range(20)], "label": ["a", "b"] * 10})

    splits = {"train": rows("parcel"), "dev": rows("refund"), "test": rows("zebra")}
    pieces = spec_for(**small | {"task": splits}).model.tokenizer.get_vocab()
    assert "▁parcel" in pieces and not {"▁refund", "▁zebra"} & set(pieces)


def test_a_resumed_run_in_a_folder_of_the_models_name_has_the_same_weights(small):
    with interrupted_after(14):
        qr.run(**small, out="embbert")
    resumed = qr.run(**small, out="embbert")
    assert resumed.result["training"]["resumed_from_step"] == 10
    assert_same_weights(resumed, qr.run(**resumed.result["config"] | {"out": "again"}))


def test_the_authors_recipe_is_a_second_call(embbert, reviews):
    recipe = {"method": "qlora", "bits": 8, "optimizer": "adamw_8bit", "select_by": "mcc", "max_steps": 3}
    run = qr.run(task=reviews, model=embbert.path, quantize=[], sparsity_curve=[], **recipe)
    assert accuracy(run, "adapter") == accuracy(run) == 1 and run.result["variants"]["adapter"]["memory"]
    assert run.result["training"]["parameters_by_dtype"]["int8"] == 4 * 3 * 128 * 128 + 2 * 16 * 128


@pytest.mark.parametrize("how", [{"sparsity": 0.5, "baseline": False}, {"pattern": "2:4", "pruning": "sparsegpt"}])
def test_it_is_pruned_trimmed_and_recovered(small, how):
    run = qr.run(**small | how | {"quantize": ["int4"], "trim_vocabulary": True, "qat_steps": 2})
    assert not run.result["failed"] and share(zeros(run)) == pytest.approx(0.5, abs=0.01)
    assert run.result["variants"]["int4"]["sparsity"] >= 0.5 and accuracy(run, "int4") > 0.9


@pytest.mark.slow
def test_a_pretrained_run_is_fine_tuned_by_its_name(small, corpus):
    # "good" needs unlike rows to become a token. Each of these fills one block.
    varied = "".join(f"good bad {number} {number + 10} {number + 20}\n" for number in range(10, 20))
    Path("corpus.txt").write_text(varied + corpus["task"].read_text())
    corpus = corpus | {"task": "corpus.txt"}
    first = qr.run(
        **small
        | corpus
        | {"objective": "mlm", "max_steps": 400, "seed": 1, "max_length": 10, "lr": None, "quantize": ["int8"]}
    )
    dense, int8 = (variant["metrics"]["perplexity"] for variant in first.result["variants"].values())
    assert dense < 3 and int8 == pytest.approx(dense, rel=0.1)
    masked = ["the good was good the bad [MASK] bad"]
    assert (
        qr.load(first, "int8").predict(masked) == qr.load(first).predict(masked) == [masked[0].replace("[MASK]", "was")]
    )
    second = qr.run(**small | {"model": first.path, "dimensions": None})
    assert accuracy(second) == 1 and second.result["variants"]["dense"]["memory"]
    assert qr.load(second).tokenizer.get_vocab() == qr.load(first).tokenizer.get_vocab()


def next_sentence_losses(**parameters):
    words = np.random.default_rng(0).choice(["ab", "cd"], 1000)
    Path("text.txt").write_text("".join(f"{word} . {word} .\n" for word in words))
    errors, adjust_loss = [], NextSentence.adjust_loss

    def recording(self, losses, outputs, *rest):
        adjusted = adjust_loss(self, losses, outputs, *rest)
        errors.append(((adjusted - losses).sum() / outputs[:, 1].sum()).item())
        return adjusted

    short = {"max_length": 7, "quantize": [], "sparsity_curve": []}
    with patch.object(NextSentence, "adjust_loss", recording):
        qr.run(task="text.txt", objective="mlm", next_sentence=True, **short | parameters)
    return errors


def test_next_sentence_prediction_learns_a_planted_cue():
    """The real cue takes minutes to learn, so here a text from elsewhere ends in the unknown token."""
    block = SentencePairs._block

    def marked(self, row):
        found = block(self, row)
        found["input_ids"][-2] = found["input_ids"][-2] if found["follows"][0] else 1
        return found

    with patch.object(SentencePairs, "_block", marked):
        losses = next_sentence_losses(model="embbert", dimensions=SMALL, max_steps=80)
    assert np.mean(losses[:3]) > 0.5 and np.mean(losses[-10:]) < 0.2


def test_the_next_sentence_loss_is_the_same_without_padding(toys):
    model = toys(head="masked", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    whole = {"model": model, "max_steps": 1, "batch_size": 1000, "limit": 40, "precision": "fp32"}
    packed, padded = (next_sentence_losses(**whole, packing=packing) for packing in (True, False))
    assert packed == pytest.approx(padded, rel=1e-4) and packed[0] > 0.1


def test_a_teacher_labels_unlabelled_and_augmented_rows(small, embbert, reviews):
    held_out = spec_for(**small).data.splits.reported["test"]["text"][:3]
    more = [f"so {word} {word}" for word in ("good", "bad") * 5]
    pd.DataFrame({"id": range(13), "text": more + held_out}).to_csv("more.csv", index=False)
    taught = small | {"teacher": embbert.path, "unlabelled": "more.csv", "augment": 2, "distill_hidden": 1, "epochs": 1}
    spec = spec_for(**taught)
    (rows, lessons), own = training_rows(spec.data, spec.model, spec.train), len(spec.data.splits.train)
    assert len(rows.tokens) == len(lessons.outputs[0]) == 3 * (own + 10)
    assert [spec.data.task.labels[index] for index in rows.targets[own : own + 10]] == qr.load(embbert).predict(more)
    assert (
        rows.targets[:own].tolist() == list(spec.data.splits.train["label"])
        and "▁so" in spec.model.tokenizer.get_vocab()
    )
    run = qr.run(**taught)
    assert accuracy(run) == 1 and "labelled 10 more rows; 3 of that file's were left out" in page(run)
    Path("more.csv").write_text("text\nsomething else\n")
    with pytest.raises(qr.InputError, match="has changed|another config"):
        qr.run(**taught, out=run.path)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"method": "qlora"}, "starts from random weights"),
        ({"objective": "clm"}, "give objective='mlm'"),
        ({"dimensions": "width=3"}, "no dimension 'width'"),
        ({"dimensions": "64"}, "dimensions must be a dict"),
        ({"model": "some/other"}, "dimensions is for the tiny architectures"),
        ({"max_length": 300}, "positions for only 256"),
        ({"augment": 2}, "needs a teacher"),
        ({"teacher": "any", "unlabelled": "missing.csv"}, "there is no missing.csv"),
        ({"next_sentence": True}, "next_sentence is for mlm"),
        ({"pattern": "structured", "sparsity": 0.5}, "Use another pattern"),
        ({"model": "nano-embedder", "dimensions": None, "sparsity": 0.5}, "no linear layers to prune"),
    ],
)
def test_what_cannot_work_is_refused_before_training(small, parameters, message):
    with pytest.raises(qr.InputError, match=message):
        qr.run(**small | parameters)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_study_compares_every_way_of_training(toys, reviews, corpus):
    given = {"tasks": reviews, "models": "embbert-nano", "student": "embbert-nano", "teacher": toys(), "limit": 60}
    given |= {"corpus": corpus["task"], "corpus_epochs": 1, "epochs": 2, "teacher_epochs": 1, "augment": 1}
    given |= {"static": "static"}
    with pytest.raises(qr.InputError, match="which models lacks"):
        compare_tiny(**given | {"student": "embbert"})
    Path("settings.ini").write_text("[DEFAULT]\ncalibration_rows = 8\n")
    text = compare_tiny(**given).save().read_text()
    (task,) = json.loads(Path("runs/tiny/tiny.json").read_text())["tasks"]
    scratch, *others = task["ways"]["rows"]
    for row in others:
        measured = accuracy(qr.open_run(Path("runs/tiny", row["run"])), "int8")
        assert row["gain"]["value"] == pytest.approx(measured - scratch["variants"]["int8"]["accuracy"]["value"])
    assert len(others) == 3 and task["bag_of_words"]["accuracy"]["value"] == 1
    (static,) = (qr.open_run(Path("runs/tiny", row["run"])) for row in task["static"])
    assert static.result["config"]["teacher"] and "static, distilled" in text
    assert "pretraining changes the score by" in text and "authors&#x27; embbert<" not in text

    other = str(shutil.copy(reviews, "other.csv"))
    given |= {"tasks": [reviews, other], "augment": "1,0", "static": []}
    with pytest.raises(qr.InputError, match="which student_tasks lacks"):
        compare_tiny(**given | {"student_tasks": [reviews], "pretrained_tasks": other})
    text = compare_tiny(**given | {"pretrained_tasks": [reviews]}).save().read_text()
    ways = [task["ways"] for task in json.loads(Path("runs/tiny/tiny.json").read_text())["tasks"]]
    assert [(len(way["rows"]), way["augment"]) for way in ways] == [(4, 1), (2, 0)]
    assert text.count("pretraining changes the score by") == 1


def test_the_manual_lists_each_architecture_with_its_true_size():
    manual = (Path(__file__).parents[1] / "docs/tiny.md").read_text()
    for name in TINY:
        (line,) = [line for line in manual.splitlines() if line.startswith(f"| `{name}` |")]
        assert f"{tiny_source(name).skeleton().base_model.num_parameters():,}" in line
