"""The studies of pruning methods and of outlier dimensions."""

import json
import math
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from transformers import AutoModel

import qresearch as qr
from qresearch.cli.main import execute_report, main
from qresearch.models.toys import save_toy
from qresearch.report.style import look
from qresearch.runs.sparse_recipe import LONGER
from qresearch.sparsity.table import PRUNINGS
from qresearch.training.trainer import RaggedTrainer
from reports.tools.pruning import compare_pruning


@pytest.mark.slow
def test_pruning_methods_are_compared_from_one_dense_run(toys, reviews):
    small = {"tasks": str(reviews), "model": toys(), "methods": "gradual,wanda,structured", "precision": "fp32"}
    small |= {"sparsities": "0.9", "structured_sparsities": "0.5", "epochs": 0.4, "calibration_rows": 16}
    execute_report("sparsity", small)
    (task,) = json.loads(Path("runs/sparsity/sparsity.json").read_text())["tasks"]
    assert len(list(Path("runs/sparsity").glob("*/result.json"))) == 4
    assert [(cell["method"], cell["steps"] > 0) for cell in task["cells"]] == [
        ("gradual", True),
        ("wanda", False),
        ("structured", True),
    ]
    assert 0.12 < task["cells"][0]["matrix_share"] < 0.15 and len(task["cells"][2]["speeds"]) == 5
    for cell in task["cells"]:
        assert (
            cell["difference"]["value"]
            == cell["metrics"]["accuracy"] - task["dense"]["variants"]["dense"]["metrics"]["accuracy"]
        )
    with patch.object(RaggedTrainer, "train", side_effect=AssertionError("trained again")):
        assert "structured, 50%" in compare_pruning(**small).save().read_text()


@pytest.mark.slow
def test_the_recipe_is_compared_as_users_get_it_and_over_seeds(toys, reviews):
    small = {"tasks": str(reviews), "model": toys(), "methods": "recipe,magnitude", "sparsities": 0.9, "limit": 32}
    page = compare_pruning(**small, seeds="0,1", precision="fp32").save().read_text()
    (task,) = json.loads(Path("runs/sparsity/sparsity.json").read_text())["tasks"]
    assert len(list(Path("runs/sparsity").glob("*/result.json"))) == 6 and "the seeds and of the rows" in page
    assert task["cells"][0]["steps"] == math.ceil(LONGER * task["dense"]["training"]["steps"])
    for cell in task["cells"]:
        runs = [qr.open_run(Path("runs/sparsity", name)).result for name in cell["runs"]]
        changes = [run["variants"]["sparse"]["difference"]["value"] for run in runs]
        assert [run["config"]["seed"] for run in runs] == [0, 1]
        low, high = cell["difference"]["interval"]
        assert cell["difference"]["value"] == pytest.approx(sum(changes) / 2)
        assert -1 <= low <= min(changes) and max(changes) <= high <= 1


def test_a_structured_sparsity_out_of_reach_is_refused_before_any_run(toys, reviews):
    with pytest.raises(qr.InputError, match=r"cannot reach sparsity 0.99 .* Ask for that\.$"):
        compare_pruning(tasks=str(reviews), model=toys(), structured_sparsities="0.5,0.99")
    assert not list(Path("runs").glob("sparsity/*"))


def test_no_two_pruning_methods_share_a_colour():
    methods = [*(name for name in PRUNINGS if name not in PRUNINGS.code), "structured"]
    assert len({look(method)["color"] for method in methods}) == len(methods)


@pytest.mark.parametrize(("family", "last_norm"), [("bert", "encoder.layer.1.output.LayerNorm"), ("gpt2", "ln_f")])
@pytest.mark.slow
def test_a_planted_outlier_is_found_before_and_after_fine_tuning(quick, family, last_norm):
    model = AutoModel.from_pretrained(save_toy(Path("loud"), family))
    with torch.no_grad():
        model.get_submodule(last_norm).weight[11] = 30
    model.save_pretrained("loud")
    study = qr.outliers(**quick | {"model": "loud", "seed": [0, 1], "epochs": 2})
    (found,) = study.result["models"]
    assert [model["outliers"][-1] for model in (found["before"], *found["seeds"])] == [[11]] * 3
    assert [seed["single"]["principal"]["dimension"] for seed in found["seeds"]] == [11, 11]
    assert len(found["seeds"][0]["single"]["accuracy"]) == 32 and len(found["seeds"][0]["int8"]["with"]) == 2
    assert list(found["int8_cost"]["ways"]) == ["plain", "outliers in float", "smoothed", "per token", "default"]
    text = study.report().save().read_text()
    assert "persist through fine-tuning holds: 1 of" in text and "Our default int8 loses" in text


@pytest.mark.slow
def test_outliers_are_followed_across_tasks(quick):
    model = AutoModel.from_pretrained(save_toy(Path("loud"), "bert"))
    with torch.no_grad():
        model.encoder.layer[1].output.LayerNorm.weight[11] = 30
    model.save_pretrained("loud")
    pd.read_csv(first := quick["task"]).iloc[::3].to_csv("third.csv", index=False)
    given = {name: value for name, value in quick.items() if name != "task"} | {"model": "loud", "max_steps": 2}
    study = qr.outliers(**given, tasks=f"{first},third.csv")
    assert [found["task"] for found in study.result["models"]] == [Path(first).stem, "third"]
    assert "<b>Reproduced</b>. In all 2 runs: 11.<" in study.report().save().read_text()


def test_the_command_line_studies_a_finished_run(dense, capsys):
    assert main(["outliers", str(dense.path), "--rows", "50", "--out", "study"]) == 0
    assert Path(capsys.readouterr().out.strip()) == Path("study/outliers.html")
    (seed,) = json.loads(Path("study/outliers.json").read_text())["models"][0]["seeds"]
    assert seed["single"]["full"]["value"] == dense.result["variants"]["dense"]["metrics"]["accuracy"]
    assert seed["single"]["best"]["value"] >= 0.9


def test_an_adapter_on_three_classes_is_studied_without_thresholds(quick):
    frame = pd.read_csv(quick["task"])
    frame.loc[::3, "label"] = "neutral"
    run = qr.run(**quick | {"task": frame, "max_steps": 2}, method="lora", merge=False)
    report = qr.outliers(run).report().save()
    assert report.parent == run.path and "needs a task with two classes" in report.read_text()
