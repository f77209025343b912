"""The engine's tokenizer gives the ids of the `tokenizers` library, and reads a row as the Python around it would."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import AWKWARD, slow_after
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import qresearch as qr
from qresearch.backends.native.build import open_runner
from qresearch.backends.native.file import file_bytes
from qresearch.backends.native.tiny import tiny_arrays
from qresearch.backends.native.tokenizer import tokenizer_arrays
from qresearch.models.own_tokenizer import SPECIAL_TOKENS, train_bpe
from qresearch.models.static import StaticConfig, StaticForSequenceClassification
from qresearch.models.tokens import StockTokenizer
from qresearch.models.toys import toy_texts
from qresearch.serving.classes import Scorer

LETTERS = [*"aaaabbbc    AB1,#[]▁éİßΣσмир日本한국어😀\u0301\u200b\t\0\u0bca", "[SEP]", "##", "[MASK"]
PAIRS = ["input_ids", "token_type_ids", "attention_mask"]


def random_texts(count, longest, seed=0):
    chance = random.Random(seed)
    return ["".join(chance.choices(LETTERS, k=chance.randint(0, longest))) for _ in range(count)]


def wordpiece(**settings):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(**settings)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    many = [chr(point) for point in range(0x4E00, 0x4F00)]  # So that some letters take two bytes.
    specials = list(SPECIAL_TOKENS.values())
    trainer = trainers.WordPieceTrainer(
        vocab_size=900, special_tokens=specials, initial_alphabet=many, show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(500, 40, seed=1), trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 4), ("[CLS]", 2))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=PAIRS, **SPECIAL_TOKENS)


def bpe(shuffled=False):
    tokenizer = train_bpe(random_texts(2000, 40, seed=1), 600, segment_ids=True)
    if shuffled:  # A merge can then make a pair that comes before it.
        ids = tokenizer.get_vocab()
        merges = [(left, right) for left in ids for right in ids if left + right in ids]
        random.Random(0).shuffle(merges)
        tokenizer.backend_tokenizer.model = models.BPE(ids, merges, unk_token="[UNK]")
    return tokenizer


def runner_with(tokenizer, threads=1):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "embedding_size": 8, "hidden_size": 16, "initializer_range": 0.5}
    model = StaticForSequenceClassification(StaticConfig(num_hidden_layers=1, type_vocab_size=2, **sizes))
    Path("model.native").write_bytes(file_bytes(tiny_arrays(model) | tokenizer_arrays(tokenizer)))
    return open_runner(Path("model.native"), threads)


TOKENIZERS = {
    "wordpiece": wordpiece,
    "bpe": bpe,
    "shuffled": lambda: bpe(shuffled=True),
    "cased": lambda: wordpiece(lowercase=False),
    "unclean": lambda: wordpiece(clean_text=False, handle_chinese_chars=False, strip_accents=False),
}


@pytest.mark.parametrize("kind", slow_after(3, list(TOKENIZERS)))
def test_the_ids_are_those_of_the_library(kind):
    tokenizer, chance = TOKENIZERS[kind](), random.Random(0)
    texts = [*random_texts(1000, 30), *("".join(chance.choices("aab", k=size)) for size in (99, 100, 101, 5000))]
    texts += ["a".join(map(chr, chance.sample(range(0xE000, end), 2000))) for end in (0x20000, 0x110000)]
    texts.append(" a".join(map(chr, range(0xD800))))
    broken = [bytes(chance.choices(b"ab \x80\x9f\xa0\xbf\xc2\xe0\xe2\xed\xf0\xf4\xff", k=8)) for _ in range(1000)]
    encoded = [*AWKWARD, *broken, *map(str.encode, texts)]
    expected = StockTokenizer(tokenizer).ids([text.decode(errors="replace") for text in encoded])
    runner = runner_with(tokenizer)
    assert [text[:200] for text, ids in zip(encoded, expected, strict=True) if runner.token_ids(text) != ids] == []


@pytest.mark.parametrize("framed", [True, False])
def test_rows_are_cut_and_pooled_as_in_python(framed):
    tokenizer = bpe()
    if not framed:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A", "$A:0 $B:1")
    runner = runner_with(tokenizer, threads=3 if framed else 1)
    texts = ["", *random_texts(40, 12), *random_texts(40, 400), *("b" + "a" * size for size in range(20)), ""]
    pairs = [("", ""), *((text, random.Random(at).choice(texts)) for at, text in enumerate(texts))]
    ids_only = type("IdsOnly", (), {"logits": staticmethod(runner.logits)})
    for max_length, window, pooling in [(4, 4, "best"), (21, 21, "mean"), (100, 80, "best"), (4, 0, ""), (20, 0, "")]:
        about = {"max_length": max_length, "windows": {"length": window, "pooling": pooling} if window else None}
        in_c, in_python = (Scorer(about, ["a", "b"], StockTokenizer(tokenizer), own) for own in (runner, ids_only))
        for rows in (texts, pairs):
            np.testing.assert_allclose(in_c.outputs(rows), in_python.outputs(rows), rtol=1e-4, atol=1e-4)


def test_a_tokenizer_that_the_engine_lacks_is_left_to_the_library():
    tokenizer, texts, answers = wordpiece(), toy_texts(8), {}
    model = StaticForSequenceClassification(StaticConfig(vocab_size=len(tokenizer) + 1))
    for name in ("engine", "tokenizers"):
        native = qr.quantize(model, "native", tokenizer=tokenizer, max_length=16)
        assert native.served.runner.has_tokenizer == (name == "engine")
        assert native.network.path.endswith("with tokenizers") == (name == "tokenizers")
        answers[name] = native.outputs(texts)
        tokenizer.add_tokens(["unheard of"])
    np.testing.assert_allclose(answers["engine"], answers["tokenizers"], atol=1e-6)
