"""A text beyond max_length is read to its end, in memory that grows no faster than the text."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from conftest import ROOT

import qresearch as qr
from qresearch.models import networks
from qresearch.models.tokens import tokenize
from qresearch.models.toys import toy_model, toy_tokenizer

pytestmark = pytest.mark.slow

PLACES = (0, 0.5, 1)


def hidden(word, place, chance, words=100):
    filler = chance.choices(["the", "was"], k=words)
    filler.insert(int(place * words), f"{word} {word}")
    return " ".join(filler)


def documents(count, seed):
    chance = random.Random(seed)
    words = chance.choices(["good", "bad"], k=count)
    return pd.DataFrame(
        {"text": [hidden(word, PLACES[at % 3], chance) for at, word in enumerate(words)], "label": words}
    )


@pytest.mark.parametrize("objective", ["classification", "multilabel", "regression"])
def test_the_deciding_words_count_wherever_they_stand(quick, objective):
    rows, new = documents(180, 0), documents(30, 1)
    rows["label"] = (rows.label == "good") * 1.0 if objective == "regression" else rows.label
    splits = {"train": rows[:150], "dev": rows[150:165], "test": rows[165:]}
    run = qr.run(
        **quick | {"task": splits, "quantize": "int8", "epochs": 14, "select_by": "loss"},
        max_length=32,
        objective=objective,
    )
    assert (
        run.result["data"]["splits"]["train"]["in_windows"] == 1
        and "several windows" in run.report().save().read_text()
    )
    for variant in ("dense", "int8"):
        answers = qr.load(run, variant).predict(list(new.text))
        if objective == "regression":
            answers = ["good" if score > 0.5 else "bad" for score in answers]
        assert answers == [[label] if objective == "multilabel" else label for label in new.label], variant


def test_a_model_of_short_texts_reads_all_of_a_long_one_unless_told_to_truncate(quick):
    filler = "the was " * 30
    texts = [f"{filler} good good good", f"{filler} bad bad bad"]
    whole, cut = (qr.load(qr.run(**quick, max_length=16, long_texts=how)) for how in ("windows", "truncate"))
    assert np.diff(whole.outputs(texts))[0] > np.diff(whole.outputs(texts))[1]
    np.testing.assert_allclose(*cut.outputs(texts), atol=1e-5)


def test_a_reranker_scores_a_passage_by_its_best_window(jobs):
    model = qr.load(qr.run(**jobs["rerank"]))
    words = ["the"] * 12 + ["good"] * 12
    passages = [" ".join(words), *(" ".join(words[at : at + 12]) for at in (0, 6, 12))]
    whole, *windows = model.predict([("was", passage) for passage in passages])
    assert whole == pytest.approx(max(windows), abs=1e-4) and max(windows) - windows[0] > 0.01


def test_a_stored_run_goes_on_truncating():
    shutil.copytree(ROOT / "tests/stored/format-1/run", "run")
    for place in ("run/dense", "run/int8", qr.export("run", "exported")):
        np.testing.assert_allclose(
            *qr.load(place).outputs(["the " * 200 + word for word in ("good", "bad")]), atol=1e-5
        )


@pytest.mark.parametrize("family", ["bert", "albert", "llama"])
def test_windows_in_parts_have_the_outputs_and_gradients_of_one_pass(monkeypatch, family):
    tokens = tokenize(
        toy_tokenizer(), ["good", "the bad " * 40, "was good " * 9], 12, {"length": 12, "pooling": "best"}
    )
    network, gradients = networks.Classifier(toy_model(family).eval()), []
    for most in (4096, 24):
        monkeypatch.setattr(networks, "_WINDOW_TOKENS", most)
        with network.running():
            logits = network(**tokens.batch(np.arange(3)))
            logits.square().sum().backward()
        gradients.append([weight.grad.to_dense() for weight in network.parameters() if weight.grad is not None])
        network.zero_grad()
        np.testing.assert_allclose(logits.detach(), network.outputs(tokens), atol=1e-5)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


CAPPED = """
import json, random, resource, sys, pandas as pd, psutil, qresearch as qr
call, chance = json.loads(sys.argv[1]) | {"max_steps": 2, "quantize": "int8"}, random.Random(0)
qr.run(**call, out="warm")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 1000 * 2**20, -1))
"""
LONGEST_PAIR = """
long = [" ".join(chance.choices(["good", "bad", "the", "was"], k=240_000))[:1_000_000] for _ in range(2)]
rows = pd.read_csv(call["task"]).assign(text_pair="the")
train = pd.concat([rows[:8], pd.DataFrame([[long[0], "positive", long[1]]], columns=rows.columns)])
run = qr.run(**call | {"task": {"train": train, "dev": rows[8:20], "test": rows[20:30]}, "max_steps": 1})
print(json.dumps([qr.load(run, variant).predict([tuple(long)]) for variant in ("dense", "int8")]))
"""
MANY_CLASSES = """
words = ["".join(chance.choices("abcdefghijkl", k=4)) for _ in range(15_000)]
texts = [" ".join([words[at % 1000]] * 3 + chance.choices(words, k=10)) for at in range(10_000)]
rows = {"text": texts, "label": [f"c{at % 1000}" for at in range(10_000)]}
print(qr.run(**call | {"task": pd.DataFrame(rows)}).result["references"]["tfidf"]["metrics"]["accuracy"])
"""


def under_a_memory_cap(program, call):
    Path("program.py").write_text(CAPPED + program)
    return json.loads(subprocess.check_output([sys.executable, "program.py", json.dumps(call, default=str)]))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces a cap on memory")
def test_the_longest_pair_and_a_thousand_classes_fit_under_a_memory_cap(quick):
    dense, int8 = under_a_memory_cap(LONGEST_PAIR, quick)
    assert dense == int8 and len(dense) == 1
    assert under_a_memory_cap(MANY_CLASSES, quick) > 0.9
