"""Embedding and reranking, held against sentence-transformers and pytrec_eval."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import pytrec_eval
from helpers import page, write_lines
from sentence_transformers import CrossEncoder, SentenceTransformer

import qresearch as qr
from qresearch.models.pooling import write_sentence_files
from qresearch.models.toys import toy_texts
from qresearch.objectives.embedding.search import searched

TEXTS = toy_texts(6)


@pytest.fixture
def beir():
    # No two documents start alike: cut short, they would be ordered by the last bits of their scores.
    chance = random.Random(0)
    texts = list({tuple(text.split()[:3]): text for text in toy_texts(200) if not text.startswith("the")}.values())[:60]
    write_lines(
        "beir/corpus.jsonl",
        [{"_id": f"d{at}", "title": "the" * (at % 2), "text": text} for at, text in enumerate(texts)],
    )
    write_lines("beir/queries.jsonl", [{"_id": at, "text": f"{at} {text}"} for at, text in enumerate(texts)])
    Path("beir/qrels").mkdir()
    for split, queries in {"train": range(40), "test": range(40, 60)}.items():
        rows = [
            (at, f"d{other}", gain)
            for at in queries
            for other, gain in ({chance.randrange(60): 1, chance.randrange(60): 0} | {at: 2}).items()
        ]
        pd.DataFrame(rows, columns=["query-id", "corpus-id", "score"]).to_csv(
            f"beir/qrels/{split}.tsv", sep="\t", index=False
        )
    return "beir"


def test_reported_queries_whose_documents_were_trained_on_are_counted(beir):
    header = "query-id\tcorpus-id\tscore\n"
    Path("beir/qrels/train.tsv").write_text(header + "0\td0\t1\n0\td1\t0\n1\td2\t1\n")
    Path("beir/qrels/test.tsv").write_text(header + (new := "40\td1\t1\n41\td3\t1\n41\td2\t0\n"))
    assert not qr.load_task(beir).caveats
    Path("beir/qrels/test.tsv").write_text(header + new + "42\td4\t1\n42\td0\t1\n")
    assert qr.load_task(beir).caveats[0].startswith("1 of the 3 queries of test have a relevant document")


def embedder(toy, mode, normalize=False, similarity="cosine"):
    about = {"pooling": {"mode": mode, "normalize": normalize}, "prompts": {"query": "good: ", "document": "bad: "}}
    write_sentence_files(
        Path(shutil.copytree(toy, "embedder")), about | {"similarity": similarity, "max_length": 12}, 32
    )
    return "embedder"


def test_ties_are_broken_as_pytrec_eval_breaks_them():
    chance, ids = np.random.default_rng(0), np.array([f"d{at}" for at in range(30)])
    scores, gains = chance.integers(3, size=(20, 30)).astype(float), chance.integers(3, size=(20, 30))
    judged, found = (
        {str(at): dict(zip(ids.tolist(), row, strict=True)) for at, row in enumerate(each.tolist())}
        for each in (gains, scores)
    )
    theirs = pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10"}).evaluate(found)
    ours = searched(scores, ids, [{"gains": dict(enumerate(row))} for row in gains.tolist()])
    assert ours["ndcg"] == pytest.approx([theirs[query]["ndcg_cut_10"] for query in judged])


def test_ndcg_is_pytrec_evals_and_the_report_has_smaller_vectors(beir, toys, plain):
    run = qr.run(beir, model=embedder(toys(), "mean"), max_steps=3, **plain | {"quantize": "int8"})
    model, corpus = qr.load(run), pd.read_json("beir/corpus.jsonl", lines=True)
    queries, qrels = pd.read_json("beir/queries.jsonl", lines=True).text, pd.read_csv("beir/qrels/test.tsv", sep="\t")
    documents = model.encode(iter((corpus.title + " " + corpus.text).str.strip()), kind="document")
    scores = model.encode(queries) @ (documents / np.linalg.norm(documents, axis=1, keepdims=True)).T
    judged = {
        str(query): dict(zip(rows["corpus-id"], rows.score, strict=True)) for query, rows in qrels.groupby("query-id")
    }
    found = {query: dict(zip(corpus._id, scores[int(query)].astype(float).tolist(), strict=True)) for query in judged}
    theirs = pd.DataFrame(pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10", "recip_rank"}).evaluate(found)).mean(
        axis=1
    )
    dense, int8 = run.result["variants"].values()
    assert [dense["metrics"]["ndcg"], dense["metrics"]["mrr"]] == pytest.approx(
        [theirs.ndcg_cut_10, theirs.recip_rank], abs=1e-3
    )
    assert len(dense["alternatives"]) == 5 and "binary vectors (4 bytes)" in page(run) and run.result["before"]["gain"]
    (crossed,) = int8["alternatives"].values()
    assert abs(crossed["difference"]["value"]) < 0.05


@pytest.mark.parametrize("pooling", [("mean", True), ("cls", False, "dot"), ("max",), ("lasttoken", True)])
def test_a_models_own_pooling_and_prompts_hold_everywhere(jobs, toys, pooling):
    given = jobs["embedding"] | {
        "model": embedder(toys(), *pooling),
        "max_length": None,
        "max_steps": 1,
        "quantize": "int8",
    }
    run = qr.run(**given)
    for ours, theirs, error in (
        ("embedder", "embedder", 1e-4),
        (run.path / "dense",) * 2 + (1e-4,),
        (run.path / "int8", run.path / "dense", 0.08),
    ):
        model, stock = qr.load(ours), SentenceTransformer(str(theirs), device="cpu")
        for kind, expected in {"query": stock.encode_query(TEXTS), "document": stock.encode_document(TEXTS)}.items():
            np.testing.assert_allclose(model.encode(TEXTS, kind), expected, atol=error * np.abs(expected).max())
    graph = onnx.load(run.path / "int8/model.onnx")
    assert {each.key: each.value for each in graph.metadata_props} == {
        "query_prompt": "good: ",
        "document_prompt": "bad: ",
    }
    assert model.predict(TEXTS, kind="document") == model.encode(TEXTS, "document").tolist() != model.predict(TEXTS)


def test_scored_pairs_are_learnt_by_their_order(toys, plain):
    rows = [
        (f"{a} {at}", f"{b} the", float(a == b)) for at in range(40) for a in ("good", "bad") for b in ("good", "bad")
    ]
    run = qr.run(
        pd.DataFrame(rows, columns=["sentence1", "sentence2", "score"]),
        objective="embedding",
        model=toys(),
        epochs=4,
        query_prompt="was ",
        **plain,
    )
    assert run.result["metric"] == "spearman" and run.result["variants"]["dense"]["metrics"]["spearman"] > 0.8
    assert "Spearman" in page(run) and SentenceTransformer(str(run.path / "dense")).prompts["query"] == "was "


def test_given_negatives_come_first():
    task = qr.load_task(
        pd.DataFrame(
            [(f"q {at}", f"p {at}", f"n {at}") for at in range(20)], columns=["anchor", "positive", "negative"]
        )
    )
    row = task.splits["train"][0]
    assert row["documents"][:2] == [row["text"].replace("q", side) for side in "pn"] and row["gains"] == [1] + [0] * 9


def test_what_cannot_be_searched_is_refused(beir, toys, dense):
    with pytest.raises(qr.InputError, match="not trained as a sentence embedder"):
        qr.run(beir, model=toys(), method="none")
    modules = json.loads(Path(embedder(toys(), "mean"), "modules.json").read_text())
    Path("embedder/modules.json").write_text(
        json.dumps([*modules, {"path": "2_LSTM", "type": "sentence_transformers.models.LSTM"}])
    )
    with pytest.raises(qr.InputError, match="'LSTM' in its modules.json"):
        qr.run(beir, model="embedder")
    with pytest.raises(qr.InputError, match="for an embedder"):
        qr.load(dense).encode(["good"])
    Path("beir/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n41\td1\t1\n42\tnone\t1\n")
    with pytest.raises(qr.InputError, match="test.tsv, line 3: the document 'none' does not exist"):
        qr.load_task(beir)


def test_a_reranker_has_pytrec_evals_scores_and_opens_as_a_cross_encoder(jobs):
    run = qr.run(**jobs["rerank"] | {"max_steps": 1, "lr": 1e-5, "limit": 8})
    rows, model = qr.load_task(jobs["rerank"]["task"]).splits["test"].to_pandas(), qr.load(run)
    rows = rows[rows.text.isin(json.loads((run.path / "predictions/inputs.json").read_text())["text"])]
    rows["score"] = model.predict(pairs := list(zip(rows.text, rows.text_pair, strict=True)))
    judged, found = (
        {
            query: dict(zip(each.text_pair, each[key].astype(kind).tolist(), strict=True))
            for query, each in rows.groupby("text")
        }
        for key, kind in (("label", int), ("score", float))
    )
    theirs = pd.DataFrame(pytrec_eval.RelevanceEvaluator(judged, {"map", "recip_rank"}).evaluate(found)).mean(axis=1)
    metrics = run.result["variants"]["dense"]["metrics"]
    assert [metrics["mrr"], metrics["map"]] == pytest.approx([theirs["recip_rank"], theirs["map"]]) and len(rows) == 24
    np.testing.assert_allclose(
        CrossEncoder(str(run.path / "dense"), device="cpu").predict(pairs), rows.score, atol=1e-5
    )


def test_no_query_is_in_two_splits_and_another_reading_is_named(jobs):
    rows = pd.read_json(jobs["rerank"]["task"], lines=True)
    for task in (qr.load_task(rows), qr.load_task({"train": rows[:200], "test": rows[150:]})):
        queries = [set(split["text"]) for split in task.splits.values()]
        assert sum(map(len, queries)) == len(set.union(*queries)) == 100
    assert "17 queries of train" in task.caveats[0]
    either = qr.load_task(rows.set_axis(["question", "sentence", "label"], axis=1))
    assert either.objective == "rerank" and "objective='classification'" in either.notes[-1]
