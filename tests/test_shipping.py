"""The model that ships is the one that was measured: the run, its export, predict.py and the stock libraries agree."""

import getpass
import json
import re
import runpy
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import ROOT
from helpers import TEXTS, write_lines

import qresearch as qr
from qresearch.cli.main import main
from qresearch.serving.model import Model

pytestmark = pytest.mark.slow

SHORT = [*TEXTS, "", " ", " good ", "naïve 東京 \U0001f600", "[PAD] the [PAD]", "half \ud83d", "a\r\nb\x00c"]
LONG = ["the was " * 150 + "good good", "bad " * 17 + "good " * 90]
PAIRS = [("was", "good"), ("", "bad"), ("good", ""), ("", ""), ("was", LONG[0]), (LONG[1], "the"), tuple(LONG)]
QUESTIONS = [("was " * size, f"{'the was ' * size}7 good the") for size in (1, 3, 40)]
NAMES = "classes pairs regression decoder multilabel tagging embedding rerank qa mlm clm chat".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def made(quick, jobs, toys, corpus, questions, plain, tmp_path_factory):
    """By its name, a run with an adapter and its float, pruned and quantized variants; and inputs for it."""
    folder, rows, runs = tmp_path_factory.mktemp("shipping"), pd.read_csv(quick["task"]), {}
    talk = write_lines(folder / "talk.jsonl", [{"prompt": "?" * size, "completion": "yes"} for size in range(1, 31)])
    (template := folder / "template.jinja").write_text(
        "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    decoder, narrow = (
        {"model": toys("llama", head="causal", pad_token_id=3), "max_new_tokens": 6},
        quick | {"max_length": 16},
    )
    cases = {
        "classes": (narrow | {"task": rows.assign(label=list("abc" * 67)[:200])}, SHORT + LONG),
        "pairs": (narrow | {"task": rows.assign(text_pair="the " * 9)}, PAIRS),
        "regression": (narrow | {"task": rows.assign(label=rows.index / 7)}, SHORT + LONG),
        "decoder": (narrow | {"model": decoder["model"]}, ["", "good<end><end>", "the was", *LONG]),
        "rerank": (jobs["rerank"], PAIRS),
        "qa": (questions, QUESTIONS),
        "mlm": (corpus | {"model": toys(head="masked"), "objective": "mlm"}, ["the [MASK] was [MASK]"]),
        "clm": (corpus | decoder | {"objective": "clm"}, ["the good", ""]),
        "chat": (plain | decoder | {"task": talk, "chat_template": template}, ["??", " a b\n"]),
    } | {name: (jobs[name], SHORT + LONG) for name in ("multilabel", "tagging", "embedding")}
    variants = {"method": "lora", "sparsity": 0.5, "pruning": "magnitude", "quantize": "int8,int4,nf4"}

    def run_of(name):
        if name not in runs:
            runs[name] = qr.run(**cases[name][0] | variants | {"max_steps": 4}, out=folder / name)
            assert not runs[name].result["failed"]
        return runs[name], cases[name][1]

    return run_of


def assert_same(first, second, tolerance=1e-4):
    """Answers, whose numbers may differ in their last digits."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list):
        for pair in zip(first, second, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert first == (pytest.approx(second, abs=tolerance, rel=tolerance) if isinstance(first, float) else second)


def private_bytes(folder, *secrets):
    """The files that hold a path of this machine, or one of the secrets."""
    places = (str(Path.cwd().parent), str(ROOT), str(Path.home()) + "/", f"-of-{getpass.getuser()}", *secrets)
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return [(file.name, secret) for file in files for secret in places if secret.encode() in file.read_bytes()]


@pytest.mark.parametrize("name", NAMES)
def test_every_variant_answers_alike_in_its_run_its_export_and_predict_py(made, name):
    run, inputs = made(name)
    for variant in run.result["variants"]:
        expected, folder = qr.load(run, variant).predict_details(inputs), qr.export(run, variant, variant)
        assert qr.load(folder).predict_details(inputs) == expected, variant
        assert not private_bytes(folder), variant
        if (name, variant) != ("embedding", "adapter"):
            script = runpy.run_path(str(folder / "predict.py"))
            assert_same(script["details"](inputs), expected, 0.1 if variant == "nf4" else 1e-4)
            assert "tokenizers" in (folder / "requirements.txt").read_text()


@pytest.mark.parametrize("name", ["classes", "pairs", "regression", "multilabel", "rerank", "decoder"])
def test_stock_transformers_agrees_on_texts_that_fit_one_window(made, name):
    run, inputs = made(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := qr.export(run, "stock"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    rows = [row for row in inputs if "\ud83d" not in row and 0 < len(tokenizer([row]).input_ids[0]) <= 16]
    with torch.no_grad():
        logits = model(**tokenizer(rows, padding=True, return_tensors="pt")).logits
    assert tokenizer.model_max_length == 16 and len(rows) >= 2
    np.testing.assert_allclose(qr.load(run).outputs(rows), logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["classes", "regression", "multilabel", "tagging", "embedding", "rerank", "qa"])
@pytest.mark.parametrize("variant", ["dense", "int8"])
def test_scores_come_from_the_code_that_ships(made, name, variant):
    run, _ = made(name)
    model, task = (
        qr.load(run, variant),
        qr.load_task(run.result["config"]["task"], objective=run.result["data"]["objective"]),
    )
    scored = qr.evaluate(model, task, split="test")
    assert scored.metrics == pytest.approx(run.result["variants"][variant]["metrics"], abs=1e-5)
    with patch.object(Model, "logits", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        qr.evaluate(model, task, split="test")


def test_predict_py_runs_in_new_environments_from_its_requirements(made):
    """A real install, without our constraints, brings the newest releases."""
    pythons = {}
    for name in NAMES:
        run, inputs = made(name)
        requirements = (folder := qr.export(run, name, "int8")) / "requirements.txt"
        if (wanted := requirements.read_text()) not in pythons:
            venv.create(place := Path(f"venv-{name}"), with_pip=True)
            pythons[wanted] = place / "bin" / "python"
            subprocess.run([pythons[wanted], "-I", "-m", "pip", "install", "-qr", requirements], check=True)
        script = f"import sys, json; sys.path[:0] = [{name!r}]; import predict; "
        script += f"print(json.dumps(predict.details({inputs!a})))"
        answers = subprocess.check_output([pythons[wanted], "-I", "-c", script])
        assert_same(json.loads(answers), qr.load(folder).predict_details(inputs))

    python, *_ = pythons.values()
    piped = subprocess.check_output([python, "-I", "classes/predict.py"], input=b"\xef\xbb\xbfgood\r\n\nbad\n")
    assert_same(
        [json.loads(line) for line in piped.splitlines()], qr.load("classes").predict_details(["good", "", "bad"])
    )
    snippet = re.search(r"```python\n(import json, numpy.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S)[1]
    snippet = snippet.replace("my-run/int8", str(made("classes")[0].path / "int8"))
    printed = subprocess.check_output([python, "-I", "-c", snippet], text=True)
    assert printed.count("'") == 4


def test_a_tiny_models_predict_py_runs_its_own_code_without_qresearch(quick):
    run = qr.run(**quick | {"model": "static-conv", "max_steps": 3, "max_length": 16})
    answers = subprocess.check_output([sys.executable, "-I", qr.export(run, "out") / "predict.py", *TEXTS, *LONG])
    assert_same([json.loads(line) for line in answers.splitlines()], qr.load(run).predict_details(TEXTS + LONG))


def test_predict_py_refuses_damaged_weights_and_a_lone_text_for_a_pair(made):
    folder = qr.export(made("pairs")[0], "out", "int8")
    with pytest.raises(ValueError, match="takes pairs"):
        runpy.run_path("out/predict.py")["predict"](["ab"])
    graph = folder / "onnx/model.onnx"
    graph.write_bytes(graph.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="model.onnx is damaged"):
        runpy.run_path("out/predict.py")["predict"](PAIRS)


def test_a_pruned_adapter_is_refused_with_its_merged_variant(quick):
    run = qr.run(**quick, method="lora", sparsity=0.5, pruning="gradual", baseline=False, max_steps=6)
    with pytest.raises(qr.InputError, match="ignore its masks.*'sparse'"):
        qr.export(run, "out", "adapter")
    assert not Path("out").exists()


def test_a_study_stands_for_its_winner(capsys):
    shutil.copytree(ROOT / "tests/stored/format-1", ".", dirs_exist_ok=True)
    study = qr.open_study("shrink")
    winner = qr.load(study.best.path / study.best.variant)
    assert main(["export", "shrink", "first"]) == main(["export", str(study.best.path), "second"]) == 0
    for place in ("shrink", "first", "second"):
        model = qr.load(place)
        assert len(model.tokenizer) == len(winner.tokenizer) < len(qr.load(study.baseline.path).tokenizer)
        assert model.predict_details(TEXTS) == winner.predict_details(TEXTS)
    assert main(["predict", "shrink", "rows.csv"]) == 0 and "prediction" in capsys.readouterr().out

    Path("shrink/study.json").write_text(json.dumps(study.result | {"winner": None}))
    for place, words in (("shrink", "has no winner"), ("sweep", "only shrink")):
        for use in (qr.load, lambda place: qr.export(place, "third"), lambda place: qr.predict_file(place, "rows.csv")):
            with pytest.raises(qr.InputError, match=words):
                use(place)


def test_an_export_holds_no_path_no_note_and_none_of_the_users_files(quick, toys):
    rows = pd.read_csv(quick["task"])
    rows.loc[3, "label"] = None  # The run's notes then name the file.
    Path("alice").mkdir()
    rows.to_csv(task := Path("alice/tickets.csv").resolve(), index=False)
    teacher = qr.run(**quick | {"task": task}, max_steps=2, out=Path("alice/teacher").resolve())
    more = {"task": task, "model": toys("electra"), "quantize": "int8", "teacher": teacher.path}
    run = qr.run(**quick | more, max_steps=2)
    for variant in run.result["variants"]:
        (run.path / variant / "notes.txt").write_text("alice")
        with (run.path / variant / "README.md").open("a") as card:  # As the cards of earlier releases had it.
            card.write(str(task))
        assert not private_bytes(qr.export(run, variant, variant), "alice", rows.text[150])


def test_an_export_is_replaced_only_when_asked_and_only_our_files(dense):
    qr.export(dense, "out")
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(qr.InputError, match="overwrite=True"):
        qr.export(dense, "out", "int8")
    assert main(["export", str(dense.path), "out", "--variant", "int8", "--overwrite"]) == 0
    assert Path("out/notes.txt").exists() and not Path("out/model.safetensors").exists()
    Path("project").mkdir()
    Path("project/README.md").write_text("mine")
    for folder in ("project", dense.path / "int4"):
        with pytest.raises(qr.InputError, match="holds no exported model"):
            qr.export(dense, folder, overwrite=True)


def test_evaluate_scores_all_of_a_new_file_and_only_the_test_set_of_the_models_own(dense, reviews):
    rows = pd.read_csv(reviews)
    rows.assign(text="new " + rows.text)[:50].to_csv("gold.csv", index=False)
    for model in (dense, qr.load(dense, "int8"), qr.export(dense, "out")):
        assert (
            len(qr.evaluate(model, "gold.csv").truths) == len(qr.evaluate(model, pd.read_csv("gold.csv")).truths) == 50
        )
        assert len(qr.evaluate(model, reviews).truths) == dense.result["data"]["rows"]["test"]
    assert len(qr.evaluate(dense, rows[:2]).truths) == 2
