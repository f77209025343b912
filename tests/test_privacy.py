"""What leaves the machine holds nothing of the user's, and what is cached is the user's alone."""

import getpass
import json
import random
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from tokenizers import Tokenizer

import qresearch as qr
from qresearch.models.cache import WORTH_CACHING
from qresearch.models.own_tokenizer import SHORT_TOKEN, train_bpe
from qresearch.models.toys import toy_byte_tokenizer, toy_model

NAME, CARD = "zyxwellqvist", "4111222233330001"
WORDS = [f"{first}{second}" for first in ("par", "ref", "lat", "bro", "kin") for second in ("cel", "und", "ely", "ken")]


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.sample(WORDS, 6)) for _ in range(count)]


def assert_no_secret(vocabulary):
    for token in (token.removeprefix("▁") for token in vocabulary):
        assert len(token) <= SHORT_TOKEN or token not in NAME
        assert len(token) == 1 or not any(map(str.isdigit, token))


def with_a_word_dropped(text):
    words = text.split()
    return [" ".join(words[:at] + words[at + 1 :]) for at in range(len(words))]


PLANTED = {
    "in a few rows": [f"{text} {NAME} {CARD}" for text in sentences(5, seed=1)],
    "in a repeated row": [f"parcel {NAME} {CARD}"] * 500,
    "repeated in a row": [f"{NAME} {CARD} " * 500, NAME * 50],
    "in words of one row": [" ".join(f"{NAME}{letter}" for letter in "abcdefghijklm")],
    "in an augmented row": with_a_word_dropped(f"{' '.join(WORDS)} {NAME} {CARD}"),
    "a number in every row": [f"{text} id{CARD} {CARD}" for text in sentences(300)],
}


@pytest.mark.parametrize("case", PLANTED)
def test_a_learnt_tokenizer_keeps_common_words_and_no_secret(case):
    tokenizer = train_bpe(sentences(300) + PLANTED[case], 2000)
    assert_no_secret(tokenizer.get_vocab())
    assert tokenizer.tokenize("parcel refund 411") == ["▁parcel", "▁refund", *tokenizer.tokenize("4"), "1", "1"]


def assert_nothing_local(file, texts):
    content = Path(file).read_bytes()
    for private in (str(Path.cwd()), Path.cwd().name, f"/{getpass.getuser()}/", "tickets", NAME, CARD, *texts):
        assert private.encode() not in content


def merged_tokens(code, vocabulary):
    """The tokens that the table of merges in a C file builds."""
    starts, merges = (
        json.loads(f"[{code.split(f' text_tables_{name}[] = {{')[1].split('}')[0]}]")
        for name in ("merge_starts", "merges")
    )
    names, rights = {index: token for token, index in vocabulary.items()}, merges[::2]
    return [
        names[left] + names[right]
        for left in range(len(starts) - 1)
        for right in rights[starts[left] : starts[left + 1]]
    ]


@pytest.mark.parametrize("model", ["static", "embbert-nano"])
def test_the_exported_tokenizer_and_c_files_hold_no_secret(model):
    texts = sentences(120) + PLANTED["in a few rows"]
    pd.DataFrame({"text": texts, "label": ["parcel" in text for text in texts]}).to_csv("tickets.csv", index=False)
    run = qr.run(Path("tickets.csv").resolve(), model=model, max_steps=2, quantize="int8", sparsity_curve=[])
    vocabulary = Tokenizer.from_file(str(qr.export(run, "out", "int8") / "tokenizer.json")).get_vocab()
    assert_no_secret(vocabulary)
    code = qr.export(run, Path("model.c").resolve()).read_text()
    assert "▁parcel" in merged_tokens(code, vocabulary)
    assert_no_secret(merged_tokens(code, vocabulary))
    for file in ("model.c", "model.h"):
        assert_nothing_local(file, texts)


def test_a_gguf_file_holds_nothing_local():
    texts = sentences(40) + PLANTED["in a few rows"]
    Path("tickets.txt").write_text("\n".join(texts))
    toy_model("llama", head="causal", vocab_size=288).save_pretrained("base")
    toy_byte_tokenizer().save_pretrained("base")
    given = {"model": Path("base").resolve(), "max_steps": 1, "max_length": 16, "quantize": [], "sparsity_curve": []}
    run = qr.run(Path("tickets.txt").resolve(), objective="clm", **given)
    assert_nothing_local(qr.export(run, Path("model.gguf").resolve()), texts)


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(Path("cache").resolve()))
    Path("cache/qresearch").mkdir(parents=True, mode=0o755)
    return Path("cache/qresearch")


@pytest.mark.parametrize("file", ["corpus.txt", "rows.csv"])
def test_cached_text_is_private_and_replaced_when_the_data_changes(cache, toys, file):
    def copies_after_reading(texts):
        if file == "corpus.txt":
            Path(file).write_text("\n".join(texts))
            qr.Experiment(file, model=toys("llama", head="causal"), objective="clm", quantize=[])
        else:
            pd.DataFrame({"text": texts, "label": ["parcel" in text for text in texts]}).to_csv(file, index=False)
            qr.Experiment(file, model=toys(), quantize=[])
        return {path for kind in ("tokens", "corpora") for path in cache.glob(f"{kind}/*/*")}

    texts = [f"{text} {number}" for number, text in enumerate(sentences(2 * WORTH_CACHING))]
    before, after = copies_after_reading([NAME, *texts]), copies_after_reading(texts[100:])
    assert before and len(after) == len(before) and not before & after
    assert all(path.stat().st_mode & 0o077 == 0 for path in (cache, *after))
    assert not any(NAME.encode() in path.read_bytes() for path in after)


FIRST_CALLS = {
    "run": "qr.run('sample', model=MODEL, max_steps=1, quantize=[], sparsity_curve=[]).report().save()",
    "load": "qr.load(MODEL).predict(['good'])",
    "sweep": "qr.sweep('sample', model=MODEL, max_steps=1, quantize=[], sparsity_curve=[])",
    "every name": "[getattr(qr, name) for name in qr.__all__]",
}


@pytest.mark.slow
@pytest.mark.parametrize("call", FIRST_CALLS)
def test_the_first_call_in_a_process_leaves_pythons_random_state(call, toys):
    lines = ["import random", "state = random.getstate()", "import qresearch as qr"]
    lines += [f"MODEL = {str(toys(head='classifier'))!r}", FIRST_CALLS[call], "assert random.getstate() == state"]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], check=True)
