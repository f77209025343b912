"""Files of queries and passages: how they are recognised, counted and scored."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytrec_eval
from helpers import page, write_lines

import qresearch as qr
from qresearch.objectives.embedding.search import searched
from qresearch.objectives.rerank.objective import ranked


def judgments(grades=(0, 1, 0, 0), names="query passage relevance"):
    rows = [
        (f"topic{at} prices", f"a page about {f'topic{at}' if grade == grades[1] else 'cats'}, part {at}.{part}", grade)
        for at in range(20)
        for part, grade in enumerate(grades)
    ]
    return pd.DataFrame(rows, columns=names.split())


@pytest.mark.parametrize(
    "names",
    [
        "query passage label",
        "query document score",
        "question sentence label",
        "question context relevance",
        "search_term product_title y",
        "text text_pair label",
        "sentence1 sentence2 score",
        "Suche text label",
        "Frage Absatz Wert",
    ],
)
def test_a_ranking_is_known_by_its_shape_and_split_by_query(names):
    rows = judgments(names=names)
    for given in (rows, rows.iloc[:, ::-1].assign(query_id=rows.index // 4)):
        task = qr.load_task(given)
        assert (task.objective, task.fingerprint) == ("rerank", qr.load_task(judgments()).fingerprint)
    assert sum(len(set(split["text"])) for split in task.splits.values()) == 20


@pytest.mark.parametrize("header", ["Search\t\tVerdict\nquery\tpassage\trelevance\n", "Suche\t\tUrteil\nq\tp\tr\n", ""])
def test_a_ranking_under_two_headers_or_none(header):
    Path("a.tsv").write_text(header + judgments().to_csv(sep="\t", header=False, index=False))
    assert qr.load_task("a.tsv").fingerprint == qr.load_task(judgments()).fingerprint


def test_lists_of_passages_and_words_for_grades():
    listed = judgments(names="query docs labels").groupby("query", sort=False).agg(list).reset_index()
    worded = judgments(("Not relevant", "Relevant", "not_relevant", "no"), "query passage label")
    assert qr.load_task(listed).fingerprint == qr.load_task(worded).fingerprint == qr.load_task(judgments()).fingerprint


def test_other_pairs_with_a_text_that_repeats_stay_classes():
    reviews = judgments(names="product review label").assign(review=[f"it lasted {at} days" for at in range(80)])
    others = [reviews, judgments(names="product review stars"), judgments(names="premise hypothesis label")]
    assert {qr.load_task(rows).objective for rows in others} == {"classification"}
    pairs = judgments(names="question sentence label")
    assert qr.load_task(pairs, objective="classification").objective == "classification"


@pytest.mark.parametrize("objective", [None, "embedding"])
def test_incomplete_rows_are_counted(objective):
    rows = judgments().astype(str)
    rows.loc[0, "query"], rows.loc[4, "passage"], rows.loc[8, "relevance"], rows.loc[12, "relevance"] = "", " ", "", "?"
    assert qr.load_task(rows, objective=objective).dropped == {"train": 4}
    triplets = pd.DataFrame([(f"q {at}", f"p {at}", f"n {at}") for at in range(20)], columns=["query", "pos", "neg"])
    triplets.loc[:2, "query"] = ""
    assert qr.load_task(triplets, objective=objective and "rerank").dropped == {"train": 3}


@pytest.mark.parametrize("grades", [(1, 5, 2, 1), (0, 3, 1, 0), (1, 2, 1, 1), (-1, 1, 0, 0)])
def test_grades_are_scored_by_ndcg_and_the_lowest_is_not_relevant(grades):
    task = qr.load_task(judgments(grades))
    truths, gains = np.array(task.worked_on["test"].to_list()[:1]), np.clip(grades, 0, None)
    best, worst = (ranked([sign * gains.astype(float)], truths)[0] for sign in (1, -1))
    assert task.metrics[0] == "ndcg" and best["ndcg"] == best["mrr"] == 1 and worst["mrr"] < 1
    qrels = {"q": {str(at): int(gain) for at, gain in enumerate(gains)}}
    run = {"q": {key: -float(gain) for key, gain in qrels["q"].items()}}
    theirs = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10"}).evaluate(run)
    assert worst["ndcg"] == pytest.approx(theirs["q"]["ndcg_cut_10"])
    embedding = qr.load_task(judgments(grades), objective="embedding")
    assert min(embedding.splits["test"][0]["gains"]) == 0


def test_a_beir_folder_is_scored_by_beirs_rules():
    ids = [f"d{at}" for at in range(20)]
    write_lines("beir/corpus.jsonl", [{"_id": key, "text": f"about {key}"} for key in ids])
    write_lines("beir/queries.jsonl", [{"_id": key, "text": f"about {key}"} for key in ids])
    qrels = {key: {ids[at + 10]: 1} for at, key in enumerate(ids[:8])} | {"d0": {"d10": 1, "gone": 2}, "d1": {"d11": 0}}
    lines = [f"{query}\t{key}\t{gain}\n" for query, gains in qrels.items() for key, gain in gains.items()]
    Path("beir/qrels").mkdir()
    Path("beir/qrels/test.tsv").write_text("".join(lines))
    Path("beir/qrels/train.tsv").write_text("d8\td18\t1\nd9\td19\t1\n")
    task = qr.load_task("beir")
    scores = np.random.default_rng(0).random((8, 20)) + np.eye(8, 20)
    truths = [{"gains": dict(zip(row["places"], row["gains"], strict=True))} for row in task.splits["test"]]
    run = {
        query: {key: score for key, score in zip(ids, row, strict=True) if key != query}
        for query, row in zip(qrels, scores.tolist(), strict=True)
    }
    theirs = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10"}).evaluate(run)
    assert searched(scores, np.array(ids), truths)["ndcg"] == pytest.approx(
        [theirs[key]["ndcg_cut_10"] for key in qrels]
    )
    assert all(row["text"] not in row["documents"] for row in task.splits["train"])


def test_a_run_on_grades_reports_ndcg_and_names_only_relevant_passages(jobs):
    run = qr.run(**jobs["rerank"] | {"task": judgments((1, 5, 2, 1)), "max_steps": 1})
    assert run.result["metric"] == "ndcg" and "nDCG" in page(run)
    assert [len(row["label"]) for row in run.predictions()] == [2, 2]
