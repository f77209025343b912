"""What the table in docs/objectives.md says works together, for each head beyond a classifier's."""

import math

import pytest

import qresearch as qr

pytestmark = pytest.mark.slow
RECIPES = {
    "gradual under lora": {"method": "lora", "sparsity": 0.5, "quantize": ["bnb8"]},
    "rigl from scratch": {"from_scratch": True, "sparsity": 0.5, "pruning": "rigl"},
    "2:4 after qlora": {"method": "qlora", "pattern": "2:4", "pruning": "sparsegpt"},
    "structured": {"pattern": "structured", "sparsity": 0.5, "quantize": ["nf4", "int4"]},
}


@pytest.fixture
def tasks(questions, corpus, ring, toys):
    return {
        "qa": questions | {"model": toys(head="span"), "trim_vocabulary": True},
        "mlm": corpus | {"model": toys(head="masked")},
        "clm": corpus | {"model": toys("gpt2", head="causal"), "max_new_tokens": 2},
        "kg": ring | {"method": "full"},
    }


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("objective", ["qa", "mlm", "clm", "kg"])
def test_a_recipe_runs_to_a_report(tasks, objective, recipe):
    quantize = [name for name in RECIPES[recipe].get("quantize", []) if (objective, name) != ("kg", "int4")]
    short = {"objective": objective, "max_steps": 3, "limit": 24, "baseline": False, "quantize": quantize}
    run = qr.run(**tasks[objective] | RECIPES[recipe] | short)
    variants = run.result["variants"]
    assert not run.result["failed"] and set(quantize) < set(variants) and run.report().save().is_file()
    assert all(math.isfinite(score) for variant in variants.values() for score in variant["metrics"].values())
    if recipe == "structured":
        assert run.result["structure"]["after"] != run.result["structure"]["before"]
    else:
        assert variants["sparse"]["sparsity"] == pytest.approx(0.5, abs=0.01)
