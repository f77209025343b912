"""The code behind our own reports, in reports/tools. Whole studies run beside the tests of what they study."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from datasets import Dataset
from helpers import spec_for

import qresearch as qr
from qresearch.data.task import inputs_of
from qresearch.models.networks import Classifier
from qresearch.models.patches import make_portable
from qresearch.models.toys import toy_model, toy_texts, toy_tokenizer
from qresearch.results.scores import Metric
from qresearch.results.studies import TrialModel
from qresearch.studies.shrink.budget import Budget
from reports.tools.benchmark import benchmark
from reports.tools.contender import typical_rows
from reports.tools.peers import stock_logits, stock_model, stock_qlora
from reports.tools.pruning import compare_pruning
from reports.tools.pruning_page import holds_until
from reports.tools.resampling import Pool, holding_rates
from reports.tools.runtimes import RUNTIMES, open_runtime, save_traced
from reports.tools.scoreboard import _kept
from reports.tools.scoreboard_page import is_matched
from reports.tools.tiny_page import _simpler


@pytest.mark.parametrize("grouped", [False, True])
def test_the_rows_of_a_round_are_as_long_as_the_training_sets(grouped):
    lengths = np.random.default_rng(0).integers(5, 128, size=3000)
    assert lengths[typical_rows(lengths, 32, 4, grouped)].mean() == pytest.approx(lengths.mean(), abs=2)


def test_the_stock_classifier_computes_what_ours_does(toys):
    spec = spec_for("sample", model=toys(), precision="fp32")
    model, rows = stock_model(spec), spec.data.splits.test
    ours = Classifier(model).outputs(spec.model.examples(rows).tokens)
    np.testing.assert_allclose(stock_logits(spec, model, inputs_of(rows)), ours, atol=1e-5)


def test_stock_qlora_has_our_loss(toys):
    task = qr.load_task(Dataset.from_list([{"prompt": "?" * size, "completion": "y" * size} for size in range(1, 31)]))
    spec = spec_for(task, model=toys("llama", head="causal"), method="qlora", precision="fp32")
    trainer = stock_qlora(spec, spec.data.splits.train, 1, Path("scratch"))
    make_portable(trainer.model)
    loss = trainer.model(**trainer.data_collator(list(trainer.train_dataset))).loss.item()
    ours = spec.model.objective.outputs(
        spec.model.objective.network(trainer.model), spec.model.examples(spec.data.splits.train)
    )
    assert loss == pytest.approx(spec.model.objective.score(ours, None)["loss"], abs=1e-2)


def test_a_peer_runtime_gives_the_models_logits_in_the_order_of_the_rows():
    model, texts, name = toy_model().eval(), toy_texts(60), "ONNX Runtime, fused and dynamic"
    save_traced(model, toy_tokenizer(), 32, Path())
    RUNTIMES[name].save(model, Path(), [])
    stock = model(**toy_tokenizer()(texts, padding=True, return_tensors="pt")).logits.detach().numpy()
    np.testing.assert_allclose(open_runtime(name, Path(), 2, False)(texts), stock, atol=0.03)


@pytest.mark.parametrize(
    ("study", "parameters", "message"),
    [
        (benchmark, {"round": 3}, "Did you mean 'rounds'?"),
        (compare_pruning, {"methods": "gradual,obert"}, "methods must be a list"),
        (compare_pruning, {"seed": 1, "seeds": "0,1"}, "seed and seeds are both given"),
        (compare_pruning, {"tasks": "sample", "epochs": "1,2"}, "one for each of the 4 sparsities"),
    ],
)
def test_a_study_refuses_bad_parameters(study, parameters, message):
    with pytest.raises(qr.InputError, match=message):
        study(**parameters)


def test_the_scoreboard_keeps_a_result_and_retries_a_failure():
    make = Mock(side_effect=[qr.InputError("No memory."), {"score": 1}])
    first, *later = (_kept(Path("rival.json"), make) for _ in range(3))
    assert list(first) == ["failed"] and later == [{"score": 1}] * 2


def test_our_rule_keeps_the_budget_more_often_than_the_plain_one():
    """Six students each truly lose over a point, and one often looks good enough. The seventh loses nothing."""
    rng = np.random.default_rng(0)
    truth = 3 * rng.normal(size=(4000, 2))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(1)
    logits = [truth + 0.9 * rng.normal(size=truth.shape) for _ in range(6)] + [truth]
    models = [TrialModel.model_construct(candidate=str(size), ship_bytes=size, speedup=1) for size in range(1, 8)]
    rates = holding_rates(Budget(Metric("accuracy"), 1), Pool(labels, truth, models, logits), 300, rounds=40)["size"]
    assert rates["plain"]["held"] < 0.75 and rates["ours"]["held"] >= 0.9


def test_a_rule_that_never_chose_a_model_is_not_said_to_have_held():
    labels = np.arange(40) % 2
    right = 5 * np.eye(2)[labels]
    pool = Pool(labels, right, [TrialModel.model_construct(candidate="wrong", ship_bytes=1, speedup=1)], [-right])
    rates = holding_rates(Budget(Metric("accuracy"), 1), pool, 20, rounds=2)
    assert rates["speed"]["ours"] == {"chose": 0, "held": None, "median_cost": None}


def test_a_rival_is_matched_by_a_model_that_is_as_accurate_and_no_larger():
    rival = {"score": {"value": 0.9}, "ship_bytes": 10}
    changes = [{}, {"ship_bytes": 11}, {"score": {"value": 0.89}}]
    assert [is_matched(rival, [rival | change]) for change in changes] == [True, False, False]


def test_a_method_holds_until_its_first_drop_of_a_point():
    drops = {0.5: -0.002, 0.7: -0.03, 0.8: -0.005}
    assert holds_until([{"sparsity": share, "difference": {"value": drop}} for share, drop in drops.items()]) == 0.5


def test_the_tiny_report_names_a_simpler_model_that_scores_higher():
    scores = {"embbert": 0.8, "embbert, distilled": 0.9, "embbert-big": 0.95, "static": 0.92, "nano-embedder": 0.85}
    shipped = {name: {"accuracy": {"value": value}, "bytes": 200_000} for name, value in scores.items()}
    assert _simpler(shipped, "embbert") == "A simpler model scores higher: static, with 92.0 in 200 kB."
    del shipped["static"]
    assert _simpler(shipped, "embbert") == "No simpler model scores above the best embbert."
