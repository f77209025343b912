"""ONNX folders on their own: without torch, without qresearch, and in JavaScript; and exporting."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from conftest import ROOT
from helpers import TEXTS, write_lines
from peft import AutoPeftModelForSequenceClassification

import qresearch as qr
from qresearch.backends.onnx.runtime import open_session
from qresearch.cli.main import main
from qresearch.models.patches import make_portable
from qresearch.models.toys import toy_texts

AWKWARD = [*TEXTS, "", " good ", "naïve 東京 \U0001f600", "good " * 300, "[PAD] the [PAD]"]
UNCHECKED = ("README.md", "predict.py", "serve.py", "Dockerfile", "requirements.txt", "checksums.json")
QUESTIONS = [("was " * size, f"{'the was ' * size}7 good the") for size in (1, 3, 20)] + [("was", "the the")]


@pytest.fixture(scope="module")
def served(dense, quick, toys, corpus, questions, plain, tmp_path_factory):
    """For each kind of model, an int8 folder and some inputs."""
    folder, rows = tmp_path_factory.mktemp("served"), pd.read_csv(quick["task"])
    talk = write_lines(folder / "talk.jsonl", [{"prompt": "?" * size, "completion": "yes"} for size in range(1, 31)])
    decoder, short = {"model": toys("llama", head="causal"), "max_new_tokens": 6}, {"max_steps": 2}
    cases = {
        "pairs": (quick | short | {"task": rows.assign(text_pair="the " * 9), "max_length": 12}, QUESTIONS),
        "regression": (quick | short | {"task": rows.assign(label=rows.index / 7)}, AWKWARD),
        "decoder": (quick | short | {"model": decoder["model"]}, ["", "good<end><end>", "the was"]),
        "qa": (questions, QUESTIONS),
        "mlm": (corpus | short | {"model": toys(head="masked"), "objective": "mlm"}, ["the [MASK] was [MASK]"]),
        "clm": (corpus | short | decoder | {"objective": "clm"}, ["the good", ""]),
        "chat": (plain | short | decoder | {"task": talk}, ["??", " a b\n"]),
    }
    return {"classes": (dense.path / "int8", AWKWARD)} | {
        name: (qr.run(**given | {"quantize": "int8"}, out=folder / name).path / "int8", inputs)
        for name, (given, inputs) in cases.items()
    }


def python(code, *arguments, executable=sys.executable, **options):
    return subprocess.check_output([executable, "-I", *code, *arguments], text=True, **options)


def test_an_onnx_folder_answers_alike_before_and_after_it_is_opened_in_full(served):
    for name, (folder, inputs) in served.items():
        model = qr.load(folder)
        light = model.predict_details(inputs)
        assert model._opened is None, name
        assert model.objective and light == model.predict_details(inputs) and model.predict([]) == []
    chat = qr.load(served["chat"][0])
    assert chat.predict([[{"role": "user", "content": "??"}]]) == chat.predict(["??"])
    for name, inputs, words in (
        ("pairs", ["one text"], "takes pairs of texts"),
        ("classes", "one text", "Put a single input in a list"),
        ("qa", [3], "'question'"),
        ("mlm", ["no mask"], "input 0 has none"),
        ("clm", ["x" * 200], "positions for 130"),
    ):
        with pytest.raises(qr.InputError, match=words):
            qr.load(served[name][0]).predict(inputs)


def test_loading_and_predicting_import_nothing_heavy(served, dense):
    cases = {str(folder): inputs for folder, inputs in served.values()}
    script = f"""import sys, json, qresearch as qr
print(json.dumps([qr.load(folder).predict(inputs) for folder, inputs in {cases!r}.items()]))
model = qr.load({str(dense.path)!r}, "int4", device="cpu")
model.predict_details(iter(["good"]), top_k=2), model.outputs(["good"]), repr(model), model.labels, model.model
assert not {{"torch", "transformers", "pandas", "onnx", "scipy"}} & set(sys.modules)"""
    found = subprocess.check_output([sys.executable, "-c", script])
    assert json.loads(found) == [qr.load(folder).predict(inputs) for folder, inputs in cases.items()]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An environment with the three packages and nothing else."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for found in map(distribution, ("onnxruntime", "tokenizers", "numpy")):
        for top in {file.parts[0] for file in found.files} - {".."}:
            (packages / top).symlink_to(found.locate_file(top))
    return folder / "bin" / "python"


def test_predict_py_needs_only_three_packages(served, bare_python):
    assert subprocess.run([bare_python, "-I", "-c", "import torch"], capture_output=True).returncode
    for name, (folder, inputs) in served.items():
        moved = qr.export(folder, name)
        script = f"import sys, json; sys.path[:0] = [{name!r}]; from predict import load; "
        script += f"print(json.dumps(load().answers({inputs!r})))"
        assert json.loads(python(["-c", script], executable=bare_python)) == qr.load(moved).predict_details(inputs)
    given = python(["classes/predict.py", *TEXTS], executable=bare_python)
    piped = python(["pairs/predict.py"], executable=bare_python, input="\t".join(QUESTIONS[0]) + "\r\n")
    assert [json.loads(line)["prediction"] for line in given.splitlines()] == qr.load("classes").predict(TEXTS)
    assert [json.loads(piped)] == qr.load("pairs").predict_details(QUESTIONS[:1])


@pytest.mark.slow
def test_the_manuals_javascript_gives_our_labels(quick, toys):
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("npm is not installed")
    manual = (ROOT / "docs/deploying.md").read_text()
    subprocess.run([*re.search(r"npm install .*", manual)[0].split(), "--prefix", ".", "--silent"], check=True)
    script, texts = re.search(r"```js\n(.*?)```", manual, re.DOTALL)[1], list(pd.read_csv(quick["task"]).text)
    sparse = {"sparsity": 0.6, "pruning": "magnitude", "epochs": 6, "quantize": "int8,int4"}
    run = qr.run(**quick | sparse | {"model": toys(intermediate_size=512)}, input_scales="per_token")
    # Node's fetch reads no files.
    files = (
        "import { readFile } from 'fs/promises';\nglobalThis.fetch = async (at) => new Response(await readFile(at));\n"
    )
    for variant in ("int8", "int4"):
        inputs = f"const folder = {json.dumps(str(run.path / variant))}, texts = {json.dumps(texts)};"
        Path("web.mjs").write_text(files + re.sub("const folder = .*", lambda _, inputs=inputs: inputs, script))
        labels = subprocess.check_output(["node", "web.mjs"], text=True).split()
        assert labels == qr.load(run, variant).predict(texts) and len(set(labels)) == 2


@pytest.mark.parametrize("variant", ["int8", "dense"])
def test_a_missing_or_damaged_file_is_named(dense, variant):
    shutil.copytree(dense.path, "run")
    for file in [file for file in Path("run", variant).iterdir() if file.name not in UNCHECKED]:
        whole = file.read_bytes()
        for content in (None, b"", whole[: len(whole) // 2]):
            file.unlink() if content is None else file.write_bytes(content)
            for place in (("run", variant), (f"run/{variant}",)):
                with pytest.raises(qr.InputError, match=re.escape(file.name)):
                    qr.load(*place)
        file.write_bytes(whole)
    assert qr.load("run", variant).predict(TEXTS) == qr.load(dense, variant).predict(TEXTS)


def test_an_onnx_predictor_can_be_pickled(dense):
    model = qr.load(dense, "int8")
    assert pickle.loads(pickle.dumps(model)).predict(TEXTS) == model.predict(TEXTS)


def test_at_90_percent_the_matrices_take_a_quarter_of_their_bytes(quick, toys):
    def matrix_bytes(folder):
        stored = onnx.load(folder / "model.onnx").graph.initializer
        return sum(len(it.raw_data) for it in stored if re.search(r"encoder.*\.(int8|scales)", it.name))

    model = toys(hidden_size=384, intermediate_size=1536, num_hidden_layers=1, head="classifier")
    loaded, texts = qr.load(model), toy_texts(16)
    sizes = [matrix_bytes(qr.quantize(loaded, "int8", out="dense").source.folder)]
    qr.prune(loaded.model, 0.9)
    sizes.append(matrix_bytes((small := qr.quantize(loaded, "int8", out="sparse")).source.folder))
    assert sizes[1] <= sizes[0] / 4 and small.census()["sparsity"] == pytest.approx(0.9, abs=1e-3)
    np.testing.assert_allclose(small.outputs(texts), loaded.outputs(texts), atol=0.15)
    for name in ("dense", "sparse"):
        open_session(Path(name, "model.onnx"), optimized_model_filepath=f"{name}.onnx")
    assert len(onnx.load("sparse.onnx").graph.node) == len(onnx.load("dense.onnx").graph.node), "no call decodes them"


def test_an_exported_onnx_folder_is_whole(dense, capsys):
    shutil.copytree(dense.path, "run")
    Path("run/int4/predict.py").unlink()  # As in a folder that the first release stored.
    assert main(["export", "run", "first", "--variant", "int4"]) == main(["export", "run", "--out", "second"]) == 0
    assert main(["export", "run", "first"]) == main(["export", "run"]) == 2 and "not empty" in capsys.readouterr().err
    shutil.rmtree("run")
    assert {"README.md", "predict.py"} < {file.name for file in Path("first").iterdir()}
    np.testing.assert_array_equal(qr.load("first").outputs(TEXTS), qr.load(dense, "int4").outputs(TEXTS))


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_an_exported_adapter_has_its_base(quick, method):
    shutil.copytree(quick["model"], "base")
    run = qr.run(**quick | {"model": "base", "max_steps": 3}, method=method, out="run")
    expected = (model := qr.load(run, "adapter")).outputs(TEXTS)
    qr.export(run, "out", "adapter")
    for folder in ("base", "run"):
        shutil.rmtree(folder)
    stock = AutoPeftModelForSequenceClassification.from_pretrained("out")
    make_portable(stock)  # With AVX512-BF16, stock bitsandbytes cannot run a 4-bit layer as narrow as a toy's.
    logits = stock(**model.tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach().float()
    np.testing.assert_allclose(logits, expected, atol=1e-4 if method == "lora" else 0.05)
    Path("out").rename("moved")
    assert np.array_equal(qr.load("moved").outputs(TEXTS), expected) and Path("moved/README.md").is_file()


def test_a_checkpoint_is_not_taken_for_the_graph_or_the_run_beside_it(dense):
    shutil.copytree(dense.path, "run")
    for folder in (qr.export("run", "run/stock"), Path("run/dense")):
        (folder / "model.onnx").write_bytes(b"another tool's")
        np.testing.assert_allclose(qr.load(folder).outputs(TEXTS), qr.load(dense).outputs(TEXTS), atol=1e-6)


def test_an_onnx_predictor_opens_in_full_from_another_working_folder(dense, monkeypatch):
    model = qr.load(qr.export(dense, "small", "int8"))
    monkeypatch.chdir(dense.path)
    assert model.tokenizer.tokenize("good") == ["good"]
