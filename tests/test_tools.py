"""Exported folders in the real tools that people deploy with. `make tools` installs those."""

import json
import os
import re
import shlex
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import requests
from architectures import MODELS
from conftest import ROOT
from helpers import TEXTS, write_lines
from huggingface_hub import ModelCard
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import processors
from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerFast

import qresearch as qr
from qresearch.models.toys import toy_byte_tokenizer, toy_model, toy_tokenizer
from qresearch.objectives.lm.modelling import GENERATIVE_MODEL

pytestmark = pytest.mark.slow

DRIVERS = ROOT / "tests/tools"
PAIRS = [(first, second) for first in TEXTS[:2] for second in TEXTS[1:]]
# Another release of ONNX Runtime may round an activation the other way. A fault moves outputs as far as another text.
SHARE_OF_SPREAD = 0.05


def tool(path):
    file = ROOT / ".venv/tools" / path
    if not file.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is not installed; run `make tools`")
    return file


def example(heading):
    section = (ROOT / "docs/tools.md").read_text(encoding="utf-8").partition(f"## {heading}\n")[2]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def published_embedder(folder, toy, mode, *more):
    modules = [Transformer(toy, max_seq_length=48), Pooling(32, mode), *more]
    SentenceTransformer(modules=modules, device="cpu", prompts={"query": "was ", "document": ""}).save(str(folder))
    return folder


def trimmed_reranker(folder):
    """Its tokenizer is BERT's under the generic class, as trimming leaves it."""
    bert = BertTokenizer(vocab=toy_tokenizer().get_vocab(), mask_token="[UNK]")
    names = bert.model_input_names
    generic = PreTrainedTokenizerFast(
        tokenizer_object=bert.backend_tokenizer, model_input_names=names, **bert.special_tokens_map
    )
    generic.save_pretrained(folder)
    toy_model(num_labels=1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def exports(tmp_path_factory, toys):
    """A folder of exports, and for each its case: the inputs, and what we make of them."""
    sources, home = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("exports")
    sparse = qr.load(toys(head="classifier", intermediate_size=512))
    qr.prune(sparse.model, 0.7)
    mean = published_embedder(sources / "mean", toys(), "mean", Normalize())
    models = {
        "shipped": ("classes", toys(head="classifier"), "int8"),
        "sparse": ("classes", sparse, "int4"),
        "decoder": ("classes", toys("llama", head="classifier", num_key_value_heads=2), "int8"),
        "tiny": ("tiny", toys("embbert", head="classifier", sep_token_id=3), "int4"),
        "reranker": ("pairs", trimmed_reranker(sources / "reranker"), "int8"),
        "embedder": ("vectors", mean, "int8"),
        "four-bits": ("vectors", mean, "int4"),
        "first-token": ("vectors", published_embedder(sources / "cls", toys(), "cls", Dense(32, 16)), "int8"),
        "traced": (
            "vectors",
            published_embedder(sources / "traced", toys("modernbert", **MODELS["modernbert"]), "mean"),
            "int8",
        ),
    }
    cases = {}
    for name, (kind, model, variant) in models.items():
        options = {"rounding": "nearest"} if variant == "int4" else {}
        made = qr.quantize(model, variant, out=sources / f"{name}-{variant}", **options)
        exported = qr.load(qr.export(made.source.folder, home / name))
        inputs = PAIRS if kind == "pairs" else TEXTS
        ours = exported.encode(inputs) if kind == "vectors" else exported.outputs(inputs)
        cases[name] = {"kind": kind, "inputs": inputs, "ours": ours.tolist()}
        if kind == "vectors":
            normalize = "Normalize" in (home / name / "modules.json").read_text()
            cases[name] |= {"prompt": "was ", "normalize": normalize, "width": ours.shape[1]}
    return home, cases


def assert_our_outputs(home, cases, command):
    (home / "cases.json").write_text(json.dumps(cases))
    (home / "answers.json").unlink(missing_ok=True)
    offline = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, cwd=home, env=os.environ | offline, check=True)
    answers = json.loads((home / "answers.json").read_text())
    for name, case in cases.items():
        spread = np.ptp(case["ours"], axis=0).max()
        np.testing.assert_allclose(answers[name], case["ours"], rtol=0, atol=SHARE_OF_SPREAD * spread, err_msg=name)


def test_transformers_js(exports):
    home, cases = exports
    (home / "node_modules").symlink_to(tool("js/node_modules"))
    (home / "both.mjs").write_text(example("transformers.js") + (DRIVERS / "in_transformers.mjs").read_text())
    known = {name: case for name, case in cases.items() if name != "decoder"}  # It has no Llama for classification.
    assert_our_outputs(home, known, ["node", "both.mjs"])
    operators = {node.op_type for node in onnx.load(home / "four-bits/onnx/model.onnx").graph.node}
    assert "GatherBlockQuantized" not in operators, "its build for browsers lacks that"


def test_fastembed_and_predict_py_under_the_oldest_onnx_runtime(exports):
    home, cases = exports
    script = example("fastembed") + (DRIVERS / "in_fastembed.py").read_text()
    assert_our_outputs(home, cases, [tool("fastembed/bin/python"), "-I", "-c", script])
    assert "onnxruntime>=1.22," in (home / "shipped/requirements.txt").read_text()


def test_the_onnx_backend_of_sentence_transformers(exports):
    home, cases = exports
    script = example("sentence-transformers") + (DRIVERS / "in_sentence_transformers.py").read_text()
    its_cases = {name: case for name, case in cases.items() if case["kind"] in ("vectors", "pairs")}
    assert_our_outputs(home, its_cases, [tool("sentence-transformers/bin/python"), "-I", "-c", script])


def test_an_export_holds_the_scored_graph_once_and_exports_again(dense):
    first = qr.export(dense, "first", "int8")
    for folder in (first, qr.export(first, "second"), qr.export(dense, "first", "int8", overwrite=True)):
        assert list(folder.rglob("model.*")) == [folder / "onnx/model.onnx"]
        assert (folder / "onnx/model.onnx").read_bytes() == (dense.path / "int8/model.onnx").read_bytes()
        assert qr.load(folder).tokenizer(TEXTS).input_ids == qr.load(dense).tokenizer(TEXTS).input_ids
    assert qr.load(first).ship_bytes() > qr.load(dense, "int8").ship_bytes()


def test_the_card_follows_the_hubs_rules(quick):
    task = Path("données 日本.csv")
    task.write_bytes(quick["task"].read_bytes())
    folder = qr.export(qr.run(**quick | {"task": task, "max_steps": 2}), "shipped")
    card = ModelCard.load(folder / "README.md").data
    assert card.pipeline_tag == "text-classification" and card.eval_results
    assert card.base_model is None, "the Hub rejects a path"
    for score in card.eval_results:
        assert re.fullmatch(r"([\w-]+/)?[\w.-]+", score.dataset_type, re.ASCII) and np.isfinite(score.metric_value)


class Ollama:
    """A server of our own on loopback, with all its files in `home`."""

    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"http://127.0.0.1:{free.getsockname()[1]}"
        self.program = tool("ollama/bin/ollama")
        self.environment = {"HOME": str(home), "OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1"}
        self.process = subprocess.Popen([self.program, "serve"], env=self.environment)

    def wait(self):
        while self.process.poll() is None:
            try:
                return requests.get(self.address)
            except requests.ConnectionError:
                time.sleep(0.1)
        pytest.fail("Ollama did not start")

    def run(self, *arguments):
        subprocess.run([self.program, *arguments], env=self.environment, check=True, capture_output=True)

    def post(self, route, **body):
        options = {"num_thread": 1} | body.pop("options", {})
        response = requests.post(f"{self.address}/api/{route}", json=body | {"stream": False, "options": options})
        response.raise_for_status()
        return response.json()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    server = Ollama(tmp_path_factory.mktemp("ollama"))
    try:
        server.wait()
        yield server
    finally:
        server.process.terminate()
        server.process.wait()


def with_a_first_token():
    """As Llama's: the tokenizer adds it, the template spells it, and a system prompt is part of the first question."""
    tokenizer = toy_byte_tokenizer()
    tokenizer.bos_token = "<unk>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<unk> $A", None, [("<unk>", 0)])
    tokenizer.chat_template = (
        "{{ bos_token }}{% for turn in messages %}{% if turn.role == 'system' %}[{{ turn.content }}]\t"
        '{% elif turn.role == "user" %}"""{{ "{{" }}\u200b {{ turn.content }}<assistant>'
        "{% else %}{{ turn.content }}<end>\n{% endif %}{% endfor %}"
    )
    return tokenizer


@pytest.mark.parametrize("make", [lambda: AutoTokenizer.from_pretrained(GENERATIVE_MODEL), with_a_first_token])
def test_ollama_sends_the_prompt_that_we_do(ollama, make):
    tokenizer = make()
    tokenizer.save_pretrained("model")
    toy_model("llama", head="causal", vocab_size=len(tokenizer)).save_pretrained("model")
    qr.export("model", "my helper.gguf")
    ollama.run("create", "prompted", "-f", "my helper.Modelfile")
    late_system = ["user", "assistant", "system", "user"]
    for roles in (["user"], ["system", "user"], ["system", "user", "assistant", "user"], late_system):
        turns = [{"role": role, "content": f'Hello, "{role}" {{{{ é }}}}'} for role in roles]
        ours = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        shown = ollama.post("chat", model="prompted", messages=turns, _debug_render_only=True)
        assert shown["_debug_info"]["rendered_template"] == ours.removeprefix("<unk>")
        answered = ollama.post("chat", model="prompted", messages=turns, options={"num_predict": 1})
        assert answered["prompt_eval_count"] == len(tokenizer(ours, add_special_tokens=False).input_ids)


def test_ollama_gives_our_replies_by_the_manuals_command(ollama, plain):
    rows = [{"prompt": f"say {index}", "completion": "odd" if index % 2 else "an even one"} for index in range(100)]
    toy_model("llama", head="causal", vocab_size=300).save_pretrained("model")
    toy_byte_tokenizer().save_pretrained("model")
    more = {"model": "model", "max_steps": 40, "lr": 1e-2, "max_new_tokens": 16, "reply_rows": 0}
    run = qr.run(write_lines(Path("chat.jsonl"), rows), **plain | more)
    qr.export(run, "helper.gguf", "f16")
    command = re.search(r"ollama (create .*)", (ROOT / "docs/chat.md").read_text(encoding="utf-8"))[1]
    ollama.run(*shlex.split(command))
    prompts = [f"say {index}" for index in range(6)]
    replies = [ollama.post("generate", model="helper", prompt=prompt) for prompt in prompts]
    assert [reply["response"].strip() for reply in replies] == qr.load(run).predict(prompts)
    assert {reply["done_reason"] for reply in replies} == {"stop"}
    parameters = ollama.post("show", model="helper")["parameters"]
    expected = {"stop": '"<end>"', "temperature": "0", "repeat_penalty": "1", "num_predict": "16"}
    assert dict(line.split() for line in parameters.splitlines()) == expected


def test_a_modelfile_is_neither_guessed_nor_overwritten(caplog):
    tokenizer = toy_byte_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ loop.index }}. {{ turn.content }}{% endfor %}"
    tokenizer.save_pretrained("model")
    toy_model("llama", head="causal", vocab_size=300).save_pretrained("model")
    qr.export("model", "numbered.gguf")
    assert "No Modelfile was written" in caplog.text and not Path("numbered.Modelfile").exists()
    Path("mine.Modelfile").write_text("FROM elsewhere")
    with pytest.raises(qr.InputError, match="mine.Modelfile exists already"):
        qr.export("model", "mine.gguf")
