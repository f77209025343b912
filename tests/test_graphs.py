"""Knowledge-graph completion, through the one path."""

import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import interrupted_after, page, spec_for
from safetensors.torch import load_file

import qresearch as qr
from reports.tools.papers_page import graph_report, keep


def test_ranks_are_reported_before_and_after_and_a_resumed_run_has_both_adapters(ring):
    run = qr.run(**ring | {"quantize": "auto"})
    with interrupted_after(4):
        qr.run(**ring, out="broken")
    resumed = qr.run(**ring, out="broken")
    assert resumed.result["training"]["resumed_from_step"] > 0
    for file in ("adapter/adapter_model.safetensors", "adapter/graph/adapter.safetensors"):
        torch.testing.assert_close(load_file(resumed.path / file), load_file(run.path / file), atol=0, rtol=0)
    untrained = spec_for(**ring).model.objective.adapter.state_dict()["layers.0.weight"]
    assert not torch.equal(load_file(run.path / file)["layers.0.weight"], untrained)

    result, ranks = run.result, np.array([row["rank"] for row in run.predictions()])
    assert list(result["variants"]) == ["dense", "adapter", "bnb8"] and len(ranks) == 20
    assert result["variants"]["dense"]["metrics"]["mrr"] == pytest.approx((1 / ranks).mean())
    assert result["before"]["metrics"]["mrr"] == result["data"]["facts"]["graph_model"]["mrr"] > 0.6
    best = max(result["references"][name]["metrics"]["mrr"] for name in ("cheap reranker", "TransE with its rule"))
    assert re.search(rf"against {100 * best:.1f} for [^:]*, the best ranking without a language model", page(run))
    keep(run.path, Path("kept"))
    published = graph_report(*Path("kept/graph").iterdir()).save("graph.html").read_text()
    assert (
        f"filtered MRR {100 * (1 / ranks).mean():.1f} against {100 * best:.1f}" in published
        and "what gave the gain" in published
    )
    (answer,) = qr.load(run, "adapter").predict_details([("5", "a", None)])
    assert answer["prediction"] in answer["candidates"] and len(answer["candidates"]) <= 4

    pruned = qr.run(
        **ring | {"model": run, "method": "none", "graph_embeddings": None, "sparsity": 0.5, "pruning": "wanda"}
    )
    assert pruned.result["variants"]["dense"]["metrics"] == pytest.approx(result["variants"]["dense"]["metrics"])


def test_a_querys_own_entity_is_a_candidate_only_where_training_has_such_a_loop(ring):
    with open(shutil.copytree(ring["task"], "loops") + "/train.tsv", "a") as train:
        train.write("0\tb\t0\n")
    np.savez("still.npz", entities=np.load(ring["graph_embeddings"])["entities"], relations=np.zeros((3, 4)))
    dift = {"graph_embeddings": "still.npz", "graph_ranker": False, "method": "lora", "max_steps": 1}
    run = qr.run(**ring | dift | {"task": "loops"})
    plain, looping = qr.load(run).predict_details([("5", "a", None), ("5", "b", None)])
    assert "5" not in plain["candidates"] and "5" in looping["candidates"]
    facts, screened = run.result["data"]["facts"], run.result["references"]["TransE with its rule"]
    assert screened["metrics"]["mrr"] == pytest.approx(facts["screened"])
    assert facts["screened"] > facts["graph_model"]["mrr"] and "for TransE with its rule, the best" in page(run)


def test_no_training_query_sees_its_own_triple_and_unseen_entities_are_scored(ring):
    folder = Path(shutil.copytree(ring["task"], "stranger"))
    for name, line in (("entities.txt", "20\n"), ("test.tsv", "19\ta\t20\n")):
        (folder / name).write_text((folder / name).read_text() + line)
    spec = spec_for(**ring | {"task": folder, "graph_embeddings": None, "candidates": 21})
    objective, splits = spec.model.objective, spec.data.splits
    held_out = splits.train.filter(lambda row: row["held_out"])
    with patch("qresearch.objectives.kg.proposals.LEAST_CHANCE", 1e-30):
        examples = spec.model.examples(held_out, training=True)
    assert len(examples.truths) == 6
    for proposal in examples.truths:
        assert proposal.answer in objective.graph.known_answers(proposal.query)
        assert proposal.answer not in objective.models.first.graph.known_answers(proposal.query)
    entities = examples.tokens.fields["entity"]
    assert entities[entities >= 0].min() >= 21  # The first TransE's rows of the adapter.
    facts = objective.data_facts(spec.model.tokenizer, splits)
    assert facts["queries"] == 22 and facts["unseen_queries"] >= 2 and facts["unseen_entities"] >= 1


def test_a_graph_too_large_for_memory_is_refused_with_the_estimate(ring):
    with (
        patch("qresearch.models.hardware.memory_quota", return_value=10**8),
        pytest.raises(qr.InputError, match=r"20 entities and 24 train triples, which need about 0\.3 GB"),
    ):
        qr.run(**ring)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_transe_on_real_umls_has_the_answer_in_its_first_ten(real_data, ring):
    spec = spec_for(**ring | {"task": "umls", "data": real_data, "graph_embeddings": None, "graph_ranker": False})
    facts = spec.model.objective.data_facts(spec.model.tokenizer, spec.data.splits)
    assert facts["queries"] == 1322 and facts["graph_model"]["hits@10"] >= 0.9 and facts["screened"] >= 0.9


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"quantize": "int8"}, "cannot be exported as int8"),
        ({"method": "none"}, "needs a run on this graph"),
        ({"max_length": 20}, "more tokens than max_length allows"),
        ({"graph_embeddings": "absent.npz"}, "Cannot read the arrays"),
    ],
)
def test_what_cannot_work_is_refused_before_training(ring, parameters, message):
    with pytest.raises(qr.InputError, match=message):
        qr.run(**ring | parameters)
    assert not Path("runs").exists()
