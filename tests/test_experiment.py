"""A run in steps; overwriting and listing runs."""

import inspect
import json
import pydoc
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import TEXTS, assert_same_weights, counting_steps, interrupted_after

import qresearch as qr
from qresearch.cli.main import main
from qresearch.config.parameters import PARAMETERS


@pytest.fixture
def short(quick):
    return quick | {"max_steps": 2}


def test_the_steps_show_themselves_are_done_once_and_give_the_weights_of_a_run(short):
    asked, heard = short | {"sparsity": 0.5, "pruning": "wanda", "quantize": "int8"}, []
    with counting_steps() as steps:
        experiment = qr.Experiment(**asked, callbacks=heard.append)
        assert not steps and not Path("runs").exists() and "<table" in experiment.task._repr_html_()
        trained = experiment.train()
        assert trained.load().census()["sparsity"] == 0 and not (experiment.path / "sparse").exists()
        pruned, quantized = experiment.prune(), experiment.quantize()
        written = {file: file.stat().st_mtime_ns for file in experiment.path.glob("*/*model*")}
        again = [repr(step()) for step in (experiment.train, experiment.prune, experiment.quantize)]
        run = experiment.measure()
        assert steps == [0, 1] and qr.run(**asked) == run and len(written) == 3
    assert written == {file: file.stat().st_mtime_ns for file in written}
    assert [list(step.paths) for step in (trained, pruned, quantized)] == [["dense"], ["sparse"], ["int8"]]
    assert pruned.facts["sparsity"] == 0.5 and quantized.load().predict(TEXTS) == qr.load(run, "int8").predict(TEXTS)
    assert [step._repr_html_().count("<img") for step in (trained, pruned)] == [2, 1]
    assert [event["event"] for event in heard if event["event"] in ("start", "end")] == ["start", "end"]
    finished = qr.Experiment(**asked)
    assert again == [repr(step()) for step in (finished.train, finished.prune, finished.quantize)]
    assert_same_weights(run, qr.run(**asked, out="whole"))


def test_a_step_out_of_order_runs_those_before_it_and_another_process_goes_on(short):
    asked = short | {"sparsity": 0.5, "baseline": False, "method": "lora"}
    experiment = qr.Experiment(**asked)
    assert "No variant" in repr(experiment.quantize()) and list(experiment.train().paths) == ["sparse", "adapter"]
    with counting_steps() as steps:
        run = qr.Experiment(**asked).measure()
        assert experiment.measure() == run and not steps
        shutil.rmtree(run.path)
        assert experiment.prune().load().census()["sparsity"] == 0.5 and steps == [0, 1]


def test_an_interrupted_step_resumes(quick):
    experiment = qr.Experiment(**quick | {"epochs": 2})
    with interrupted_after(12):
        experiment.train()
    assert experiment.train().facts["resumed_from_step"] == 10 and not experiment.prune().paths


def test_overwrite_makes_the_run_anew_and_keeps_what_is_not_the_runs(short):
    old = qr.run(**short | {"quantize": "nf4"}, head_start="random", out="run")
    shutil.copytree("run/dense", "run/my-copy")
    Path("run/notes.txt").touch()
    with pytest.raises(qr.InputError, match="seed was 0, now 1.*overwrite=True"):
        qr.Experiment(**short, seed=1, out="run")
    for mistake, words in (({"pruning": "wnda"}, "Unknown pruning"), ({"model": "run"}, "would delete run/dense")):
        with pytest.raises(qr.InputError, match=words):
            qr.run(**short | mistake, out="run", overwrite=True)
    experiment = qr.Experiment(**short, seed=1, out="run", overwrite=True)
    assert qr.open_run("run") == old
    with counting_steps() as steps:
        experiment.train()
        new = experiment.measure()
        assert qr.run(**new.result["config"]) == new and steps == [0, 1]
        assert main(["train", "--task", str(short["task"]), "--model", short["model"], *FLAGS, "--overwrite"]) == 0
    assert steps == [0, 1, 0] and new.result["config"]["head_start"] == "fitted" and not Path("run/nf4").exists()
    assert Path("run/notes.txt").exists() and qr.load("run/my-copy")


FLAGS = ["--max-steps", "1", "--quantize", "none", "--sparsity-curve", "none", "--out", "run"]


def test_overwrite_keeps_the_rows_that_the_run_reads(short):
    config = qr.run(**short | {"task": pd.read_csv(short["task"])}, out="run").result["config"]
    with counting_steps() as steps:
        assert qr.run(**qr.run(**config, overwrite=True).result["config"]) and steps == [0, 1]


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.txt": "mine"},
        {"result.json": "{}", "README.md": "mine"},
        {"run.json": '{"format": 1, "tool": "another"}'},
        {"run.json": "not JSON", "data": "mine"},
        {"study.json": '{"format": 1, "kind": "sweep"}'},
        {"run.json": json.dumps({"format": 99, "task": "", "config": {}, "data": "", "models": []}), "README.md": ""},
    ],
)
def test_overwrite_never_deletes_what_is_not_a_run(short, files):
    Path("folder").mkdir()
    for name, text in files.items():
        Path("folder", name).write_text(text)
    with pytest.raises(qr.InputError, match="folder"):
        qr.run(**short, out="folder", overwrite=True)
    assert {file.name: file.read_text() for file in Path("folder").iterdir()} == files


def test_runs_are_listed_whatever_their_state(dense, short, capsys):
    assert qr.list_runs().empty and main(["runs"]) == 0 and "no runs" in capsys.readouterr().out
    for name in ("whole", "study/holed", "study/damaged"):
        shutil.copytree(dense.path, f"runs/{name}")
    shutil.rmtree("runs/study/holed/int8")
    Path("runs/study/damaged/result.json").write_text("{")
    qr.Experiment(**short, out="runs/begun").train()
    table = qr.list_runs().set_index("status").sort_index()
    assert [Path(path).name for path in table.path] == ["whole", "holed", "begun", "damaged"]
    assert table.score["finished"] == dense.result["variants"]["dense"]["metrics"]["accuracy"]
    assert main(["runs", "runs/study"]) == 0 and len(capsys.readouterr().out.splitlines()) == 3
    assert main(["runs", "absent"]) == 2


@pytest.mark.parametrize("door", [qr.run, qr.Experiment])
def test_help_shows_every_parameter_with_its_default_and_meaning(door):
    shown, signature = pydoc.render_doc(door, renderer=pydoc.plaintext), inspect.signature(door)
    for name, item in PARAMETERS.items():
        assert f"{name} = {item.default!r}" in shown and item.meaning in shown
        assert name == "task" or signature.parameters[name].default == item.default


def test_overwrite_keeps_a_users_folders_whatever_their_names(short):
    qr.run(**short, out="run")
    for name in ("trimmed", "wandb", "tensorboard", "predictions"):
        Path("run", name).mkdir(exist_ok=True)
        shutil.copy(short["task"], f"run/{name}/mine.csv")
    with pytest.raises(qr.InputError, match="would delete run/dense"):
        qr.run(**short | {"model": "run"}, out="run", overwrite=True)
    qr.run(**short, out="run", overwrite=True)
    assert {file.parent.name for file in Path("run").glob("*/mine.csv")} == {
        "trimmed",
        "wandb",
        "tensorboard",
        "predictions",
    }


def test_a_step_makes_a_deleted_variant_again_and_notices_another_run(short):
    experiment = qr.Experiment(**short | {"quantize": "nf4"}, out="run")
    shutil.rmtree(experiment.quantize().paths["nf4"])
    with counting_steps() as steps:
        assert experiment.quantize().load().predict(TEXTS) and experiment.measure() and not steps
    qr.run(**short, seed=1, out="run", overwrite=True)
    with pytest.raises(qr.InputError, match="holds a run with another config"):
        experiment.measure()
