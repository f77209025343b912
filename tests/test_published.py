"""Embedders and rerankers in the forms that they are published in, held against sentence-transformers."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import page, write_lines
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, StaticEmbedding, Transformer
from tokenizers import normalizers
from transformers import BertTokenizer

import qresearch as qr
from qresearch.models.toys import toy_byte_tokenizer, toy_model, toy_texts, toy_tokenizer

pytestmark = pytest.mark.slow

TEXTS = [*toy_texts(4), "The GOOD Cat", "good [SEP] BAD", "", " ", "the was " * 300 + "good " * 300]
PAIRS = [("was 1", "good good"), ("was 2", "bad the"), ("the", "cat 42")]


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def publish(*modules, folder="published"):
    SentenceTransformer(modules=list(modules), device="cpu", prompts={"query": "Was ", "document": ""}).save(folder)
    return folder


def transformer(toy):
    torch.manual_seed(0)
    return Transformer(toy, max_seq_length=24), Pooling(32, "mean")


def static(limit=None):
    torch.manual_seed(0)
    tokenizer = toy_tokenizer().backend_tokenizer
    if limit:
        tokenizer.enable_truncation(limit)
    return StaticEmbedding(tokenizer, embedding_dim=32)


def assert_vectors(ours, theirs, error=1e-4):
    model, stock = qr.load(ours), SentenceTransformer(str(theirs), device="cpu")
    for kind, expected in {"query": stock.encode_query(TEXTS), "document": stock.encode_document(TEXTS)}.items():
        np.testing.assert_allclose(model.encode(TEXTS, kind), expected, atol=error * np.abs(expected).max())


def assert_kept_everywhere(jobs, published, method, **more):
    """In qr.load, in each variant of a run, in its export, and in predict.py."""
    assert_vectors(published, published)
    given = {"model": published, "method": method, "max_length": None, "quantize": "int8,int4", "limit": 32}
    run = qr.run(**jobs["embedding"] | given | {"epochs": 1} | more)
    assert not run.result["failed"]
    reference = published if method == "none" else run.path / "dense"
    errors = {"int8": 0.08, "int4": 0.5, "nf4": 0.5}
    for variant in run.result["variants"]:
        folder = qr.export(run, variant, variant)
        assert_vectors(folder, reference, errors.get(variant, 1e-4))
        if variant == "dense":
            assert_vectors(folder, folder)
        if variant in ("dense", "int8", "int4"):
            predict = runpy.run_path(str(folder / "predict.py"))["predict"]
            np.testing.assert_allclose(predict(TEXTS), qr.load(run, variant).encode(TEXTS), atol=1e-4)
    return run


@pytest.mark.parametrize("method", ["none", "lora"])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_do_lower_case_lowers_the_texts_of_a_cased_tokenizer(jobs, toys, method, rebuilt):
    """A `BertTokenizer` is rebuilt from its settings whenever it is loaded."""
    published, tokenizer = publish(*transformer(toys())), toy_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    if rebuilt:
        tokenizer = BertTokenizer(vocab=tokenizer.get_vocab(), do_lower_case=False)
    tokenizer.save_pretrained(published)
    edit_json("published/sentence_bert_config.json", do_lower_case=True, max_seq_length=24)
    run = assert_kept_everywhere(jobs, published, method)
    upper, lower = qr.load(run, "int8").encode(["GOOD", "good"])
    assert upper.tolist() == lower.tolist()


@pytest.mark.parametrize("method", ["none", "full", "lora"])
def test_dense_modules_follow_the_pooling(jobs, toys, method):
    body = transformer(toys())
    narrow = Dense(48, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True)
    published = publish(*body, Normalize(), Dense(32, 48), narrow, Normalize())
    run = assert_kept_everywhere(jobs, published, method, quantize="int8,int4,nf4")
    saved = sum(file.stat().st_size for file in (run.path / "dense").rglob("*.safetensors"))
    assert qr.load(run, "dense").weight_bytes() == saved
    for name, values in load_file(run.path / "dense/3_Dense/model.safetensors").items():
        assert torch.equal(values, narrow.state_dict()[name])


def test_dense_modules_survive_pruning_quantize_and_further_training(jobs, toys):
    published = publish(*transformer(toys()), Dense(32, 8))
    module = Path(published, "2_Dense")
    torch.save(load_file(module / "model.safetensors"), module / "pytorch_model.bin")
    (module / "model.safetensors").unlink()
    qr.quantize(published, "int8", out="quantized")
    assert_vectors("quantized", published, 0.08)
    given = jobs["embedding"] | {"max_steps": 2, "limit": 32}
    first = qr.run(**given | {"model": published, "method": "lora", "merge": False})
    second = qr.run(**given | {"model": first.path, "sparsity": 0.5, "pruning": "magnitude"})
    assert_vectors(second.path, qr.export(second, "sparse"))
    assert qr.load(qr.run(**given | {"model": published, "from_scratch": True})).encode(TEXTS).shape[1] == 8


@pytest.mark.parametrize(("method", "limit"), [("none", None), ("full", 20)])
def test_a_static_embedder_reads_no_special_tokens(jobs, method, limit):
    table = static(limit)
    published = publish(table, Dense(32, 16), Normalize()) if limit else publish(table)
    run = assert_kept_everywhere(jobs, published, method)
    trained = load_file(run.path / "dense/model.safetensors")["embedding.weight"]
    assert torch.equal(trained[:-1], table.embedding.weight) == (method == "none") and not trained[-1].any()
    assert "nDCG" in page(run)
    by_default = qr.run(**jobs["embedding"] | {"model": published, "lr": None, "max_steps": 1})
    assert by_default.result["config"]["lr"] == 0.1
    trimmed = qr.run(**jobs["embedding"] | {"model": run.path, "method": "none", "trim_vocabulary": True})
    assert_vectors(folder := qr.export(trimmed, "trimmed", "trimmed"), folder)
    for refused in ({"method": "lora"}, {"sparsity": 0.5}, {"quantize": "nf4"}):
        with pytest.raises(qr.InputError, match="is a static embedder"):
            qr.run(**jobs["embedding"] | {"model": published} | refused)


@pytest.mark.parametrize("place", [".", "0_StaticEmbedding"])
def test_a_static_embedder_opens_in_model2vecs_layout_and_in_a_folder_of_its_own(place):
    published = Path(publish(static(), Normalize()))
    (published / "model.safetensors").unlink()
    (published / place).mkdir(exist_ok=True)
    (published / "tokenizer.json").rename(published / place / "tokenizer.json")
    shared = {"embeddings": torch.randn(9, 32), "mapping": torch.arange(80) % 9, "weights": torch.rand(80)}
    save_file(shared, published / place / "model.safetensors")
    (published / place / "config.json").write_text('{"model_type": "model2vec"}')
    first, second = json.loads((published / "modules.json").read_text())
    (published / "modules.json").write_text(json.dumps([first | {"path": place}, second]))
    assert_vectors(published, published)
    native, texts = qr.quantize(published, "native"), ["", "good", "the café was bad"]
    assert native.served.runner.has_tokenizer
    np.testing.assert_allclose(native.encode(texts), qr.load(published).encode(texts), atol=0.02)


def test_modules_that_would_give_other_vectors_are_refused(jobs, toys):
    published = publish(*transformer(toys()), Dense(32, 8, activation_function=torch.nn.Softplus()))
    with pytest.raises(qr.InputError, match="activation .*Softplus"):
        qr.run(**jobs["embedding"] | {"model": published})
    edit_json("published/2_Dense/config.json", activation_function="torch.nn.Tanh", out_features=9)
    with pytest.raises(qr.InputError, match="do not fit"):
        qr.load(published)
    Path("published/2_Dense/model.safetensors").unlink()
    with pytest.raises(qr.InputError, match="lacks 2_Dense/model.safetensors"):
        qr.load(published)


def test_e5_gets_its_prefixes_unless_its_files_or_its_run_say_otherwise(jobs, toys):
    named = publish(*transformer(toys()), folder="e5-base-v2")
    assert_vectors(named, named)
    edit_json("e5-base-v2/config_sentence_transformers.json", prompts={})
    expected = SentenceTransformer(named).encode(TEXTS, prompt="passage: ")
    np.testing.assert_allclose(qr.load(named).encode(TEXTS, "document"), expected, atol=1e-4)
    given = jobs["embedding"] | {"method": "none", "limit": 16}
    run = qr.run(**given | {"model": named})
    assert SentenceTransformer(str(run.path / "dense")).prompts == {"query": "query: ", "document": "passage: "}
    plain = qr.run(**given | {"model": Path(named).rename("other")})
    assert not any(qr.load(qr.export(plain, "my-e5-base")).served.about["prompts"].values())


def test_truncated_documents_of_a_corpus_are_counted(toys, plain):
    texts = [f"{at} " + "good " * (30 if at >= 33 else 3) for at in range(40)]
    write_lines("beir/corpus.jsonl", [{"_id": f"d{at}", "text": text} for at, text in enumerate(texts)])
    write_lines("beir/queries.jsonl", [{"_id": at, "text": f"the {at}"} for at in range(10)])
    Path("beir/qrels").mkdir()
    Path("beir/qrels/test.tsv").write_text(
        "query-id\tcorpus-id\tscore\n" + "".join(f"{at}\td{at}\t1\n" for at in range(10))
    )
    run = qr.run("beir", model=publish(*transformer(toys())), method="none", **plain)
    assert run.result["data"]["facts"]["documents"] == {"test": {"documents": 40, "truncated": 7}}
    assert "7 of the 40 documents that the test queries search were truncated to 24 tokens" in page(run)


@pytest.mark.parametrize(
    ("family", "labels", "signs"),
    [("bert", ["LABEL_0"], [1]), ("roberta", ["LABEL_0", "LABEL_1"], [-1, 1]), ("bert", ["yes", "no"], [1, -1])],
)
def test_a_reranker_keeps_its_head(jobs, toys, family, labels, signs):
    published = toys(family, head="classifier", id2label=dict(enumerate(labels)))
    logits = CrossEncoder(published).predict(PAIRS, activation_fn=torch.nn.Identity())
    expected, given = logits.reshape(len(PAIRS), -1) @ signs, jobs["rerank"] | {"model": published}
    run = qr.run(**given | {"method": "none", "quantize": "int8"})
    np.testing.assert_allclose(qr.load(run).predict(PAIRS), expected, atol=1e-4)
    np.testing.assert_allclose(qr.load(run, "int8").predict(PAIRS), expected, atol=0.05)
    np.testing.assert_allclose(CrossEncoder(str(qr.export(run, "out"))).predict(PAIRS), expected, atol=1e-4)
    scored = qr.evaluate(published, qr.load_task(given["task"]), split="test")
    assert scored.metrics == pytest.approx(run.result["variants"]["dense"]["metrics"], abs=1e-4)
    for more in ({"method": "full", "teacher": published}, {"method": "lora"}):
        barely = qr.run(**given | more | {"max_steps": 1, "lr": 1e-8, "limit": 8})
        assert barely.result["before"] and "fresh" not in page(barely)
        for variant in barely.result["variants"]:
            np.testing.assert_allclose(qr.load(barely, variant).predict(PAIRS), expected, atol=1e-3)


def test_an_adapter_with_two_logits_reranks_by_their_difference(jobs, quick):
    adapter = qr.run(**quick, method="lora", merge=False, max_steps=2)
    logits = qr.load(adapter).outputs(["good", "bad"])
    run = qr.run(**jobs["rerank"] | {"model": adapter.path, "method": "none", "limit": 8})
    scores = qr.load(run).model(**qr.load(run).tokenizer(["good", "bad"], return_tensors="pt")).logits
    np.testing.assert_allclose(scores.detach()[:, 0], logits[:, 1] - logits[:, 0], atol=1e-4)


TEMPLATE = """{% set text = messages | map(attribute="content") | list %}<user>{{ text[0] }} "Q": {{ text[1] }}
D: {{ text[2] }}{% if add_generation_prompt %}<end><assistant>{% endif %}"""


def token_reranker(family, no, template=TEMPLATE, **settings):
    toy_model(family, head="causal", vocab_size=300, num_key_value_heads=2, head_dim=8, **settings).save_pretrained(
        "writer"
    )
    tokenizer = toy_byte_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = template, "<unk>"
    tokenizer.save_pretrained("writer")
    options = {"chat_template": {"add_generation_prompt": True}}
    modules = [Transformer("writer", transformer_task="text-generation", processing_kwargs=options), LogitScore(40, no)]
    CrossEncoder(modules=modules, prompts={"web": "Judge."}, default_prompt_name="web").save_pretrained("published")
    return "published"


@pytest.mark.parametrize(("family", "no", "tied"), [("llama", 50, False), ("qwen3", None, True)])
def test_a_language_model_reranks_by_its_tokens(jobs, family, no, tied):
    published = token_reranker(family, no, tie_word_embeddings=tied)
    pairs = [*PAIRS, (" good ", "the<end><assistant> café\n"), ("", "")]
    expected = CrossEncoder(published).predict(pairs, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(qr.load(published).predict(pairs), expected, atol=1e-4)
    given = jobs["rerank"] | {"model": published, "max_length": 64, "limit": 8}
    run = qr.run(**given | {"method": "none", "quantize": "int8"})
    assert "fresh" not in page(run)
    for variant, tolerance in {"dense": 1e-4, "int8": 0.1}.items():
        predict = runpy.run_path(str(qr.export(run, variant, variant) / "predict.py"))["predict"]
        np.testing.assert_allclose(predict(pairs), expected, atol=tolerance)
        long_pair = [("was 1", "the cat was good " * 40)]
        np.testing.assert_allclose(predict(long_pair), qr.load(run, variant).predict(long_pair), atol=1e-4)
    np.testing.assert_allclose(CrossEncoder("dense").predict(pairs), expected, atol=1e-4)
    more = {"method": "full", "teacher": published} if tied else {"method": "lora", "baseline": published}
    barely = qr.run(**given | more | {"max_steps": 1, "lr": 1e-8})
    for variant in barely.result["variants"]:
        np.testing.assert_allclose(qr.load(barely, variant).predict(pairs), expected, atol=1e-3)


def test_rerankers_whose_scores_cannot_be_reproduced_are_rejected(jobs, toys):
    with pytest.raises(qr.InputError, match="prompt of published alone has"):
        qr.run(**jobs["rerank"] | {"model": token_reranker("llama", 50), "max_length": 24})
    with pytest.raises(qr.InputError, match="once and unchanged"):
        qr.run(**jobs["rerank"] | {"model": token_reranker("llama", 50, TEMPLATE.replace("[2]", "[2] | trim"))})
    with pytest.raises(qr.InputError, match="caps its logits"):
        qr.run(**jobs["rerank"] | {"model": token_reranker("gemma2", 50)})
    published = publish(*transformer(toys()), Dense(32, 1, module_output_name="scores"))
    edit_json("published/config_sentence_transformers.json", model_type="CrossEncoder")
    with pytest.raises(qr.InputError, match="through the modules"):
        qr.run(**jobs["rerank"] | {"model": published})
