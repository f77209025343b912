"""The static students and slim, as ordinary runs."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import TEXTS, assert_same_weights, interrupted_after, slow_after
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qresearch as qr
from qresearch.data.unlabelled import augmented

SLIM = "num_hidden_layers=1,hidden_size=16,intermediate_size=16,embedding_size=8"


@pytest.fixture(scope="module")
def taught(dense, reviews):
    return {"task": reviews, "teacher": dense.path, "max_steps": 40, "sparsity_curve": [], "calibration_rows": 32}


def accuracies(run):
    assert not run.result["failed"]
    return [variant["metrics"]["accuracy"] for variant in run.result["variants"].values()]


@pytest.mark.parametrize("model", slow_after(2, ["slim", "static-lstm", "static-conv", "static"]))
def test_a_student_learns_from_its_teacher_and_reads_new_words(taught, model):
    more = {"dimensions": SLIM, "lr": 1e-2} if model == "slim" else {}
    run = qr.run(**taught, model=model, **more, quantize="int8,int4", teacher_variant="int8", augment=2)
    assert min(accuracies(run)) >= 0.95 and qr.run(**run.result["config"]) == run
    tokenizer = qr.load(run).tokenizer
    assert tokenizer.unk_token not in tokenizer.tokenize("a quixotic zebra, 1984".replace(",", ""))
    assert qr.load(run, "int4").predict(["", "good good", "bad bad"])[1:] == ["positive", "negative"]


def test_a_static_student_trains_tokens_that_its_rows_lack_and_resumes(taught):
    given = taught | {"model": "static", "max_steps": 6, "weight_decay": 0, "quantize": []}
    projected, plain = qr.run(**given), qr.run(**given, teacher_embeddings=False)
    unseen = qr.load(plain).tokenizer.convert_tokens_to_ids("z")
    vectors = [qr.load(run).model.get_input_embeddings().weight[unseen] for run in (projected, plain)]
    assert (vectors[0] - vectors[1]).abs().max() > 1e-3
    with interrupted_after(4):
        qr.run(**given, out="resumed")
    assert qr.run(**given, out="resumed").result["training"]["resumed_from_step"] == 4
    assert_same_weights("resumed", projected)


def test_stock_transformers_opens_a_slim_student(taught):
    run = qr.run(**taught | {"max_steps": 2}, model="slim", dimensions=SLIM, quantize=[], distill_hidden=1)
    model, tokenizer = (
        kind.from_pretrained(run.path / "dense") for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    logits = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(logits, qr.load(run).outputs(TEXTS), atol=1e-4)
    assert type(model).__module__.startswith("transformers.") and model.config.num_attention_heads == 2


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["roberta", "distilbert", "gpt2"])
def test_students_of_other_architectures_regress(quick, toys, teacher):
    rows = pd.read_csv(quick["task"])
    task = rows.assign(label=np.where(rows.label == "positive", 9.5, 1.5) + rows.index / 100)
    run = qr.run(**quick | {"task": task, "model": toys(teacher), "epochs": 6})
    given = {"task": task, "teacher": run.path, "max_steps": 60, "quantize": [], "sparsity_curve": []}
    for model in ("static",) if teacher == "gpt2" else ("static", "slim"):
        assert qr.run(**given, model=model).result["variants"]["dense"]["metrics"]["pearson"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("model", ["static-conv", "static-lstm"])
def test_a_static_student_tells_whether_two_texts_match_without_qresearch(model):
    chance = np.random.default_rng(0)
    first, second = (chance.choice(list("abcdefghijklmnop"), (600, 3)) for _ in range(2))
    same = np.arange(600) % 2 == 0
    second[same] = first[same, ::-1]
    rows = pd.DataFrame({"text": map(" ".join, first), "text_pair": map(" ".join, second), "label": same})
    run = qr.run(rows, model=model, max_steps=60, quantize="int8", sparsity_curve=[])
    assert min(accuracies(run)) > 0.9
    script = f"""import sys, transformers as T
folder, pairs = {str(run.path / "dense")!r}, [("a b c", "c a b"), ("a b", "d e f g")]
model = T.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
tokenizer = T.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
print(*model(**tokenizer(pairs, padding=True, return_tensors="pt")).logits.flatten().tolist())
assert "qresearch" not in sys.modules"""
    stock = np.array(subprocess.check_output([sys.executable, "-c", script]).split(), float)
    np.testing.assert_allclose(stock, qr.load(run).outputs([("a b c", "c a b"), ("a b", "d e f g")]).ravel(), atol=1e-4)


def test_altered_copies_suit_pairs_and_scripts_without_spaces():
    rows = [("今天的天气非常好我们去公园散步吧",), ("这家餐厅的服务让人非常失望不推荐",)]
    copies = augmented(rows, 20, seed=0)
    assert len(set(copies)) > 30 and not any(" " in text for (text,) in copies) and augmented(rows, 5, 0) == copies[:10]
    pairs = [(text, text) for text in ("one two three four five six seven", "a b c d e f g h")]
    # Sides that are altered apart differ in over four words.
    assert np.mean([len(set(a.split()) ^ set(b.split())) for a, b in augmented(pairs, 50, 0)]) < 2


def test_what_cannot_be_a_student_is_refused(taught, toys, corpus):
    for given, words in (
        ({"model": "slim", "teacher_embeddings": True}, "is for a static student"),
        ({"model": "slim", "teacher": None}, "is cut from its teacher"),
        ({"model": "slim", "teacher": toys("gpt2", head="classifier")}, "must have BERT's blocks"),
        ({"model": "slim", "dimensions": "hidden_size=20"}, "a multiple of 8"),
        ({"model": "slim", "dimensions": "num_hidden_layers=3"}, "can be 2 at most"),
        ({"model": "static", "dimensions": "embeding_size=3"}, "Did you mean 'embedding_size'"),
        ({"model": "static", "method": "lora"}, "needs method='full'"),
        ({"model": "static", "distill_hidden": 1}, "has no blocks"),
        ({"model": "static", "teacher_variant": "int5"}, "has no variant 'int5'"),
        ({"model": "static", "teacher": None, "task": corpus["task"], "objective": "mlm"}, "is for classification"),
    ):
        with pytest.raises(qr.InputError, match=words):
            qr.run(**taught | given)
