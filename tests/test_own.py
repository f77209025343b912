"""A user's own pruning method, quantizer, metric, objective or task."""

import re
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import torch
from conftest import ROOT
from helpers import TEXTS, counting_steps, page, share, zeros
from sklearn.metrics import balanced_accuracy_score

import qresearch as qr
from qresearch.config.registry import code_digest
from qresearch.models.toys import toy_model
from qresearch.objectives.classification import Classification
from qresearch.sparsity.schedules import Gradual

pytestmark = pytest.mark.usefixtures("registries")


@pytest.fixture
def finished(dense, reviews):
    return {"task": reviews, "model": dense, "method": "none", "quantize": [], "sparsity_curve": []}


def scripts(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def run_script(script, **settings):
    Path("settings.ini").write_text("[DEFAULT]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()))
    exec(script, variables := {"__name__": "script"})
    return variables


def test_the_manuals_pruning_method(toys):
    script = scripts("contributing.md")[0]
    table = run_script(script, model=toys(), max_steps=2, sparsity_curve="none")["study"].table
    sparse = table[table.variant == "sparse"].set_index("pruning")
    assert len(script.splitlines()) <= 20 and sparse.zeros["ria"] == pytest.approx(0.6, abs=0.001)
    assert not torch.equal(zeros(sparse.path["ria"]), zeros(sparse.path["magnitude"]))


def test_the_manuals_kind_of_task_trains_quantizes_predicts_and_reports(toys, registries):
    run = run_script(scripts("contributing.md")[1], model=toys(), lr=3e-3, epochs=8, precision="fp32")["run"]
    assert not run.result["failed"] and run.result["variants"]["int8"]["metrics"]["micro_f1"] > 0.9
    assert qr.load(run, "int8").predict(["order 7 was good and bad"]) == [["complaint", "praise"]]
    assert qr.load(run).model.config.problem_type == "multi_label_classification"
    Path("new.txt").write_text("order 8 was good\n")
    assert qr.predict_file(run, "new.txt", out="new.csv").prediction.tolist() == [["praise"]]
    assert "int8 has" in (shown := page(run)) and "praise" in shown and len(run.errors()) < 10
    registries()
    assert "int8 has" in page(qr.open_run(run.path))
    with pytest.raises(qr.InputError, match="Unknown objective 'tags'.*qr.register_objective"):
        qr.load(run)


@pytest.mark.slow
def test_the_manuals_parts_and_steps():
    variables = run_script("\n".join(scripts("library.md")))
    assert variables["before"].interval[0] > 0.25 and list(variables["run"].result["variants"])[1:] == [
        "sparse",
        "int8",
        "native",
    ]


def test_editing_a_function_gives_a_new_run(finished):
    def register(sign, **options):
        def ranked(model, target, calibration):
            return {name: sign * layer.weight.abs() for name, layer in target.layers(model).items()}

        qr.register_pruning("Mine", ranked, **options)

    register(1)
    first = qr.run(**(asked := finished | {"sparsity": 0.5, "pruning": "mine"}))
    with pytest.raises(qr.InputError, match="'mine' is registered already. Give overwrite=True"):
        register(-1)
    register(1, overwrite=True)
    waiting = qr.Experiment(**asked, seed=1)
    assert qr.run(**asked) == first
    register(-1, overwrite=True)
    second = qr.run(**asked)
    assert second.path != first.path and share(zeros(first) != zeros(second)) > 0.999
    with pytest.raises(qr.InputError, match="its pruning method mine has been edited since"):
        qr.run(**asked, out=first.path)
    with pytest.raises(qr.InputError, match="has been edited. Make a new Experiment"):
        waiting.prune()


def test_a_digest_follows_helpers_constants_and_methods_but_not_counters():
    def digest(edit="", into=""):
        source = "POWER, calls, count = 2, [], 0\ndef helper(x): return x**POWER\n"
        source += "class Own:\n size = 3\n def method(self):\n  global count\n  count += 1\n  calls.append(helper(1))\n"
        exec(source.replace(edit, into), variables := {"__name__": "cell"})
        before = code_digest(variables["Own"])
        variables["Own"]().method()
        assert code_digest(variables["Own"]) == before
        return before

    edits = [("= 2,", "= 3,"), ("x**", "x*"), ("size = 3", "size = 4"), ("helper(1)", "helper(2)")]
    assert digest() == digest() and len({digest(), *(digest(*edit) for edit in edits)}) == 5


def test_a_method_may_prune_in_place_or_in_training(quick, caplog):
    class AtOnce(Gradual):
        def update(self, masks, step):
            return super().update(masks, self.last) if step == 1 else masks

    qr.register_pruning("at_once", AtOnce)
    run = qr.run(**quick | {"max_steps": 4, "sparsity": 0.5, "pruning": "at_once", "baseline": False})
    assert [entry["sparsity"] for entry in run.result["training"]["history"]] == [0.5] * 4
    qr.register_pruning("idle", lambda model, target, calibration: None)
    qr.prune(toy_model(), 0.5, "idle")
    assert "idle left 0% of the weights zero" in caplog.text
    qr.register_pruning("wrong", lambda model, target, calibration: {})
    with pytest.raises(qr.InputError, match="'wrong' must return nothing, or a dict"):
        qr.prune(toy_model(), 0.5, "wrong")


def test_a_quantizer_is_a_variant_and_a_part(finished, dense):
    seen = []
    qr.register_quantizer(
        "half", lambda model, calibration: seen.append(len(calibration)) or model.half(), calibrated=True
    )
    variants = qr.run(**finished | {"quantize": "half", "calibration_rows": 7}).result["variants"]
    assert variants["half"]["bytes"] < 0.55 * variants["dense"]["bytes"] and "difference" in variants["half"]
    assert qr.quantize(dense, "half", calibration=TEXTS).weight_bytes() == variants["half"]["bytes"] and seen == [7, 4]
    with pytest.raises(qr.InputError, match="calibration for half"):
        qr.quantize(dense, "half")


def test_a_metric_is_scored_everywhere_and_can_choose_the_epoch(quick, finished, dense):
    before = qr.run(**finished)
    qr.register_metric("balanced", balanced_accuracy_score)
    after = qr.run(**finished)
    assert after.path == before.path and after.result["variants"]["dense"]["intervals"]["balanced"][0] > 0.5
    assert (
        qr.evaluate(dense, quick["task"]).metrics["balanced"]
        == after.result["variants"]["dense"]["metrics"]["balanced"]
    )
    qr.register_metric("spread", lambda truths, logits: logits.std(), raw=True, higher_is_better=False)
    run = qr.run(**quick, select_by="spread")
    scores = {entry["step"]: entry["metrics"]["spread"] for entry in run.result["training"]["evaluations"]}
    assert run.result["training"]["best_step"] == min(scores, key=scores.get) < 30 and "spread" in page(run)


def test_an_objective_may_change_only_the_loss(quick):
    class Doubled(Classification):
        def loss(self, outputs, targets):
            return 2 * super().loss(outputs, targets)

    qr.register_objective("doubled", Doubled)
    own, usual = (qr.run(**quick | {"max_steps": 1, "objective": name}).result for name in ("doubled", None))
    assert own["training"]["history"][0]["loss"] == pytest.approx(2 * usual["training"]["history"][0]["loss"])
    assert own["references"].keys() == usual["references"].keys() and own["data"]["objective"] == "doubled"


def test_a_task_has_a_name_and_other_rows_give_another_run(finished, reviews):
    frame = pd.read_csv(reviews).rename(columns={"text": "a", "label": "b"})
    qr.register_task("mine", frame, text="a", label="b")
    first = qr.run(**finished | {"task": "mine"})
    assert first.result["data"]["name"] == "mine" and qr.run(**first.result["config"]) == first
    qr.register_task("mine", lambda: frame[:100], text="a", label="b", overwrite=True)
    assert qr.run(**finished | {"task": "mine"}).result["data"]["rows"]["test"] == 10


def test_mistakes_are_refused_before_training(quick):
    class Summed(Classification):
        def loss(self, outputs, targets):
            return super().loss(outputs, targets).sum()

    qr.register_objective("summed", Summed)
    qr.register_metric("off", lambda truths, predictions: 0, objective="regression")
    for call, words in {
        lambda: qr.register_pruning("wanda", print, overwrite=True): "a name of qresearch's own",
        lambda: qr.register_quantizer("dense", print): "a name of qresearch's own",
        lambda: qr.register_quantizer("../up", print): "A name must be",
        lambda: qr.register_metric("f1", print): "registered already",
        lambda: qr.register_task("GLUE", quick["task"]): "registered already",
        lambda: qr.register_task("absent", "absent.csv"): "no file or folder absent.csv",
        lambda: qr.register_pruning("mine", lambda model: None): r"a function of \(model, target, calibration\)",
        lambda: qr.register_metric("mine", print, objective="clasification"): "Did you mean 'classification'",
        lambda: qr.register_objective("mine", print): "a subclass of qr.Objective",
        lambda: qr.run(**quick, objective="summed"): "one number for each row",
        lambda: qr.run(**quick, select_by="off"): "register it with objective='classification'",
        lambda: qr.register_metric("broken", lambda a, b: {}[1]) or qr.run(**quick): "The metric 'broken' failed",
    }.items():
        with pytest.raises(qr.InputError, match=words), counting_steps() as steps:
            call()
        assert not steps and not Path("runs").exists()


CELL = """
import os
import qresearch as qr
from qresearch.objectives.classification import Classification
from qresearch.sparsity.schedules import Static

class Noted(Classification):
    def loss(self, outputs, targets):
        open(f"process-{os.getpid()}", "w").close()
        return super().loss(outputs, targets)

class Fixed(Static):
    pass

qr.register_objective("noted", Noted)
qr.register_task("mine", lambda: given["task"], objective="noted")
qr.register_pruning("fixed", Fixed)
qr.register_quantizer("half", lambda model, calibration: model.half())
qr.register_metric("misses", lambda truths, said: (truths != said).sum(), objective="noted", higher_is_better=False)
own = dict(task="mine", pruning="fixed", quantize="half", select_by="misses", sparsity=0.5, baseline=False)
study = qr.sweep(**given | own, seed=[0, 1], workers=2, max_steps=3)
assert not study.failed, study.failed
search = qr.search(**given | own, space="warmup=0..0.5", trials=2, workers=2, max_steps=3)
assert set(search.table.state) == {"finished"}, search.table.error
"""


@pytest.mark.slow
def test_what_a_cell_registers_reaches_the_workers(quick):
    cells = [f"given = {quick | {'task': str(quick['task'])}!r}", CELL]
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": ""}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel), "own.ipynb"
    )
    papermill.execute_notebook("own.ipynb", "out.ipynb", progress_bar=False)
    study = qr.open_study("runs/sweep")
    assert len(list(Path().glob("process-*"))) >= 4 and set(study.table.variant) == {"sparse", "half"}
    assert [run.result["training"]["resumed_from_step"] for run in study.runs] == [3, 3], "the workers' were reused"


def test_a_method_is_seeded_without_dropout_and_may_give_any_scores():
    def chance(model, target, calibration):
        assert not model.training
        scores = {name: torch.rand_like(layer.weight) for name, layer in target.layers(model).items()}
        for score in scores.values():
            score[0], score[1], score[2] = -1e9, -torch.inf, torch.inf
        return scores

    qr.register_pruning("chance", chance)
    first, again, other = (
        qr.prune(toy_model().train(), 0.5, "chance", seed=seed).bert.encoder.layer[0].output.dense.weight == 0
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and share(first != other) > 0.3 and first[:2].all() and not first[2].any()


@pytest.mark.parametrize(
    "values", [(torch.float16, torch.bfloat16), (np.int64(1), np.int64(2)), (Path("a"), Path("b"))]
)
def test_a_digest_covers_defaults_of_other_kinds(values):
    assert len({code_digest(lambda value=value: value) for value in values}) == 2


def test_a_method_with_state_does_not_block_the_next_step(finished):
    class Counting:
        calls = 0

        def __call__(self, model, target, calibration):
            self.calls += 1
            return {name: layer.weight.abs() for name, layer in target.layers(model).items()}

    qr.register_pruning("counting", method := Counting())
    experiment = qr.Experiment(**finished, sparsity=0.5, pruning="counting")
    assert experiment.prune() and experiment.measure() and method.calls == 1


def test_a_quantizer_may_write_to_weights_and_must_give_a_model(dense):
    qr.register_quantizer("halve", lambda model, rows: model.classifier.bias.mul_(0.5).sum())
    with pytest.raises(qr.InputError, match="This one gave a Tensor"):
        qr.quantize(dense, "halve")
