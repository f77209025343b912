"""Knowledge-graph completion, through the one path."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import interrupted_after, page, spec_for
from safetensors.torch import load_file

import qresearch as qr


def test_ranks_are_reported_before_and_after_and_a_resumed_run_has_both_adapters(ring):
    run = qr.run(**ring | {"quantize": "auto"})
    with interrupted_after(4):
        qr.run(**ring, out="broken")
    resumed = qr.run(**ring, out="broken")
    assert resumed.result["training"]["resumed_from_step"] == 3
    for file in ("adapter/adapter_model.safetensors", "adapter/graph/adapter.safetensors"):
        torch.testing.assert_close(load_file(resumed.path / file), load_file(run.path / file), atol=0, rtol=0)
    untrained = spec_for(**ring).model.objective.adapter.state_dict()["layers.0.weight"]
    assert not torch.equal(load_file(run.path / file)["layers.0.weight"], untrained)

    result, ranks = run.result, np.array([row["rank"] for row in run.predictions()])
    assert list(result["variants"]) == ["dense", "adapter", "bnb8"] and len(ranks) == 20
    assert result["variants"]["dense"]["metrics"]["mrr"] == pytest.approx((1 / ranks).mean())
    assert result["before"]["metrics"]["mrr"] == result["data"]["facts"]["graph_model"]["mrr"] > 0.6
    assert "the graph model alone" in page(run)
    (answer,) = qr.load(run, "adapter").predict_details([("5", "a", None)])
    assert answer["prediction"] in answer["candidates"] and len(answer["candidates"]) == 4

    pruned = qr.run(
        **ring | {"model": run, "method": "none", "graph_embeddings": None, "sparsity": 0.5, "pruning": "wanda"}
    )
    assert pruned.result["variants"]["dense"]["metrics"] == pytest.approx(result["variants"]["dense"]["metrics"])


def test_a_querys_own_entity_is_a_candidate_only_where_training_has_such_a_loop(ring):
    with open(shutil.copytree(ring["task"], "loops") + "/train.tsv", "a") as train:
        train.write("0\tb\t0\n")
    np.savez("still.npz", entities=np.load(ring["graph_embeddings"])["entities"], relations=np.zeros((3, 4)))
    run = qr.run(**ring | {"task": "loops", "graph_embeddings": "still.npz", "method": "lora", "max_steps": 1})
    plain, looping = qr.load(run).predict_details([("5", "a", None), ("5", "b", None)])
    assert "5" not in plain["candidates"] and "5" in looping["candidates"]
    facts, screened = run.result["data"]["facts"], run.result["references"]["candidates in the graph model's order"]
    assert screened["metrics"]["mrr"] == pytest.approx(facts["screened"])
    assert facts["screened"] > facts["graph_model"]["mrr"] and "only a gain over that" in page(run)


@pytest.mark.slow
def test_transe_on_real_umls_has_the_answer_in_its_first_ten(real_data, ring):
    spec = spec_for(**ring | {"task": "umls", "data": real_data, "graph_embeddings": None})
    facts = spec.model.objective.data_facts(spec.model.tokenizer, spec.data.splits)
    assert facts["queries"] == 1322 and facts["graph_model"]["hits@10"] >= 0.9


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
