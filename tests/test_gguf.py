"""GGUF files, read by the real llama.cpp."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import page, write_lines
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

import qresearch as qr
from qresearch.backends.gguf.backend import require_llama_cpp
from qresearch.backends.gguf.vocabulary import tokenizer_family
from qresearch.backends.gguf.write import write_gguf
from qresearch.models.toys import toy_byte_tokenizer, toy_model
from qresearch.objectives.lm.modelling import GENERATIVE_MODEL

pytestmark = pytest.mark.slow

AWKWARD = [
    "Hello,  world!\n\n\tIt's 12345.678 o'clock; WE'LL see   ",
    "naïve café, Привет, 你好世界, ไทย, 👩‍👩‍👧 ½",
    'a\r\nb  \n  c\u00a0d {"x": [1, 22]}',
    "  two spaces, and<end>a special token",
]


@pytest.fixture(scope="module")
def llama():
    if find_spec("llama_cpp") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp is not installed; run `make llama`")
    return lambda file, **options: require_llama_cpp().Llama(
        str(file), n_ctx=128, n_threads=1, verbose=False, **options
    )


@pytest.fixture(scope="module")
def talk(tmp_path_factory, plain):
    """Parameters for a chat run of a toy, by its architecture and config."""
    rows = [{"prompt": f"say {index}", "completion": "odd" if index % 2 else "an even one"} for index in range(100)]
    task = write_lines(tmp_path_factory.mktemp("data") / "chat.jsonl", rows)

    def parameters(family="llama", **config):
        folder = tmp_path_factory.mktemp(family)
        toy_model(family, head="causal", vocab_size=300, **config).save_pretrained(folder)
        toy_byte_tokenizer().save_pretrained(folder)
        return plain | {"task": task, "model": folder, "max_steps": 40, "lr": 1e-2, "max_new_tokens": 16}

    return parameters


def test_the_three_are_variants_like_any_other(talk, llama):
    run = qr.run(**talk() | {"quantize": ["f16", "q8_0", "q4_0"]})
    dense, f16, q8, q4 = run.result["variants"].values()
    assert f16["path"] == "llama.cpp" and dense["bytes"] > f16["bytes"] > q8["bytes"] > q4["bytes"]
    assert f16["metrics"]["loss"] == pytest.approx(dense["metrics"]["loss"], abs=2e-3)
    assert f16["metrics"]["exact_match"] == dense["metrics"]["exact_match"] > 0.4
    assert q4["parameters"] == dense["parameters"] and "q4_0" in page(run)
    prompts = [f"say {index}" for index in range(11)]
    assert qr.load(run, "f16").predict(prompts) == qr.load(run).predict(prompts)
    assert qr.export(run, "model.gguf").read_bytes() == (run.path / "q8_0/model.gguf").read_bytes()
    assert qr.load(qr.export(run, "moved", "q8_0")).predict(prompts) == qr.load(run, "q8_0").predict(prompts)
    assert Path("moved/Modelfile").read_text() == Path("model.Modelfile").read_text()
    for arguments, message in [(["model.gguf"], "exists already"), (["other.gguf", "int8"], "one of 'f16'")]:
        with pytest.raises(qr.InputError, match=message):
            qr.export(run, *arguments)


@pytest.mark.parametrize(("family", "more"), [("qwen2", {}), ("llama", {"method": "qlora", "merge": False})])
def test_llama_cpp_chats_from_the_file_alone(talk, llama, family, more):
    run = qr.run(**talk(family, tie_word_embeddings=family == "qwen2") | more | {"reply_rows": 0})
    chatting = llama(qr.export(run, "model.gguf", variant="f16"))
    for prompt in ("say 4", "say 17"):
        (choice,) = chatting.create_chat_completion(
            [{"role": "user", "content": prompt}], temperature=0, max_tokens=16
        )["choices"]
        assert [choice["message"]["content"].strip()] == qr.load(run).predict([prompt])
        assert more or choice["finish_reason"] == "stop"


ROPE = {"rope_theta": 100.0, "factor": 8.0}
LLAMA3 = ROPE | {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": LLAMA3, "head_dim": 16},
        {"rope_parameters": ROPE | {"rope_type": "linear"}, "attention_bias": True, "mlp_bias": True},
    ],
)
def test_the_logits_are_the_models(llama, config):
    model, ids = toy_model("llama", head="causal", vocab_size=288, **config).eval(), list(range(10, 60))
    for parameter in (found for name, found in model.named_parameters() if name.endswith("bias")):
        torch.nn.init.normal_(parameter, std=0.3, generator=torch.Generator().manual_seed(0))
    write_gguf(Path("model.gguf"), model, toy_byte_tokenizer(), "f16", [])
    (opened := llama("model.gguf", logits_all=True)).eval(ids)
    torch.testing.assert_close(
        torch.tensor(opened.scores[:50]), model(torch.tensor([ids])).logits[0], atol=0.01, rtol=0
    )


def llama3_like():
    words = json.loads(Qwen2Tokenizer().backend_tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    split = pre_tokenizers.Split(Regex(words["Regex"].replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
    (found := smollm()).backend_tokenizer.model.ignore_merges = True
    found.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return found


def qwen2_like():
    (found := smollm()).backend_tokenizer.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    return found


def smollm():
    return AutoTokenizer.from_pretrained(GENERATIVE_MODEL)


def smollm_as_stored():
    """transformers leaves out this file's splitting of digits."""
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_pretrained(GENERATIVE_MODEL), eos_token="<|im_end|>")


def llama2_like():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(AWKWARD[::2] * 3, trainers.BpeTrainer(vocab_size=80, show_progress=False))
    found = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "<end>", *(f"<0x{byte:02X}>" for byte in range(256)), *found["vocab"]]
    made = Tokenizer(
        models.BPE({piece: at for at, piece in enumerate(pieces)}, [*map(tuple, found["merges"])], byte_fallback=True)
    )
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>", eos_token="<end>", unk_token="<unk>")


@pytest.mark.parametrize(
    ("family", "make"),
    {
        "gpt-2": smollm,
        "smollm": smollm_as_stored,
        "qwen2": qwen2_like,
        "llama-bpe": llama3_like,
        "default": llama2_like,
    }.items(),
)
def test_llama_cpp_cuts_awkward_text_into_the_same_tokens(llama, family, make):
    (tokenizer := make()).add_tokens(["o'clock"])
    assert tokenizer_family(tokenizer) == family
    write_gguf(
        Path("model.gguf"), toy_model("llama", head="causal", vocab_size=len(tokenizer) + 3), tokenizer, "q8_0", []
    )
    opened = llama("model.gguf", vocab_only=True)
    for text in AWKWARD if family != "default" else [text.replace("o'clock", "") for text in AWKWARD]:
        assert (
            opened.tokenize(text.encode(), add_bos=False, special=True)
            == tokenizer(text, add_special_tokens=False).input_ids
        )


def test_what_cannot_be_written_is_refused_before_training(talk, toys, quick):
    cases = {
        "of the Llama and Qwen2 architectures": talk("gpt2"),
        "SmolLM, Qwen2 and Llama 3": talk() | {"model": toys("llama", head="causal")},
        "the activation gelu": talk(hidden_act="gelu"),
        "BertForSequenceClassification": quick,
        r"pip install '\.\[llama\]'": talk(),
    }
    for message, parameters in cases.items():
        with pytest.raises(qr.InputError, match=message), patch.dict("sys.modules", llama_cpp=None):
            qr.run(**parameters | {"quantize": "q8_0"})
    assert not Path("runs").exists()


@pytest.mark.parametrize(("features", "warned"), [(b"CPU : SSE3 = 1 | ", True), (b"CPU : AVX2 = 1 | ", False)])
def test_a_build_without_this_cpus_instructions_is_named(llama, monkeypatch, caplog, features, warned):
    monkeypatch.setattr("llama_cpp.llama_print_system_info", lambda: features)
    monkeypatch.setattr("qresearch.backends.gguf.backend.cpu_flags", lambda: ("avx2",))
    require_llama_cpp()
    assert ("built without the AVX2" in caplog.text) == warned
