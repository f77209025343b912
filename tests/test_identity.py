"""A run is its resolved values: defaults may change, and a stored run stays itself."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from conftest import ROOT
from helpers import counting_steps, interrupted_after, spec_for

import qresearch as qr
from qresearch.config.migrate import FIRST_VALUES, migrate
from qresearch.runs import choice
from qresearch.runs.identity import Identity, identifying
from qresearch.runs.request import make_request
from qresearch.runs.resolve import resolve


@pytest.fixture
def short(quick):
    return {name: value for name, value in quick.items() if name != "lr"} | {"epochs": 2}


def test_a_run_that_out_names_resumes_and_returns_under_other_defaults(short):
    with interrupted_after(12):
        qr.run(**short, out="run")
    with patch("qresearch.runs.defaults.default_lr", return_value=0.5), patch.object(qr.Config, "warmup", 0.3):
        fresh = spec_for(**short).train
        run = qr.run(**short, out="run")
        with counting_steps() as steps:
            assert qr.run(short["task"], quantize="auto", out="run") == run and not steps
    config = run.result["config"]
    assert (fresh.lr, fresh.warmup, config["lr"], config["warmup"]) == (0.5, 0.3, 5e-4, 0.1)
    assert run.result["training"]["resumed_from_step"] == 10


def test_a_call_is_told_what_it_takes_from_the_stored_run_and_refused_if_it_contradicts_it(short, caplog):
    pruned = {"max_steps": 1, "pruning": "magnitude", "out": "run"}
    run = qr.run(**short | pruned, model_sparsity=0.1, seed=3)
    assert qr.run(**short | pruned, model_sparsity=0.1) == run and "keeps its seed=3" in caplog.text
    for other, difference in (({"model_sparsity": 0.05}, "sparsity was"), ({"sparsity": 0}, "another config")):
        with pytest.raises(qr.InputError, match=difference):
            qr.run(**short | pruned | other, seed=3)
    with pytest.raises(qr.InputError, match="epochs was None, now 2"):
        qr.run(**short, out="run")


def test_a_stored_run_cannot_give_trust_in_remote_code(short):
    qr.run(**short, max_steps=1, trust_remote_code=True, out="run")
    assert not spec_for(short["task"], model=short["model"], out="run").config.trust_remote_code


def test_a_call_without_out_finds_the_folder_that_an_earlier_release_named():
    call = stored_call("format-1-7b6c15a", "sweep")
    folders = {replace(spec_for(**call | {"seed": seed}), runs=Path("sweep")).folder for seed in call["seed"]}
    assert folders == {file.parent for file in Path("sweep").glob("*/run.json")}


def test_a_dense_run_that_is_overwritten_is_not_taken_as_the_baseline(short):
    qr.run(**short, max_steps=2, out="run")
    run = qr.run(**short, max_steps=2, sparsity=0.5, out="run", overwrite=True)
    assert Path(run.result["baseline"]["source"]).is_relative_to("runs")


def test_an_experiment_tries_its_models_at_its_first_step_and_not_before(short, toys):
    first, second = toys(), toys(num_hidden_layers=1)
    with (
        patch.multiple(choice, DEFAULT_MODEL=first),
        patch.dict(choice.ALTERNATIVES, {first: (second,)}),
        patch.dict(choice.MEGABYTES, {first: 1, second: 1}),
        counting_steps() as steps,
    ):
        experiment = qr.Experiment(**short | {"model": "auto"}, max_steps=3)
        assert not steps and experiment.config.model == "auto"
        experiment.train()
    assert steps == [0, 1, 2] * 3 and experiment.config.model in (first, second) and experiment.path.is_dir()


def test_every_parameter_has_a_value_for_the_runs_that_were_stored_without_it():
    assert FIRST_VALUES.keys() == qr.Config().to_dict().keys()


def stored_call(release, kind):
    shutil.copytree(ROOT / "tests/stored" / release, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())["calls"][kind]


FIRST_RULES = {"head_start": "random", "lazy_embeddings": False, "temperature_scaling": False}


def test_the_first_releases_values_find_its_runs_and_its_search():
    call = stored_call("format-1", "sweep")
    specs = [spec_for(**call | {"seed": seed}, **FIRST_RULES) for seed in call["seed"]]
    assert {replace(spec, runs=Path("sweep")).folder for spec in specs} == set(Path("sweep").glob("rows-*"))
    before = qr.open_study("search").table
    assert qr.search(**stored_call("format-1", "search"), **FIRST_RULES, out="search").table.equals(before)


def test_a_first_release_run_is_the_same_run_where_the_later_rules_do_not_apply():
    identity = Identity("corpus", identifying(qr.Config(lr=0.01).to_dict()), "rows", ["weights"])
    stored = migrate(identity.hashed(), "run.json")["config"]
    assert replace(identity, config=identifying(stored)).difference(identity) is None


def test_a_stored_dense_run_is_found_although_its_call_named_a_pruning_method():
    call = stored_call("format-1", "sweep") | {"seed": 0, "sparsity": 0, "pruning": "wanda"}
    run = Path(qr.open_study("sweep").runs[0])
    request = replace(make_request(call.pop("task"), call), earlier_run=run)
    assert resolve(request).folder == run
    assert resolve(request.changed(pattern="2:4")).folder != run
    assert resolve(request.changed(quantize=("auto", "nf4"))).folder != run


def test_none_contradicts_a_stored_limit_and_is_told_of_a_stored_rate(short, caplog):
    call = short | {"max_steps": 1, "limit": 40, "lr": 0.01, "out": "run"}
    run = qr.run(**call)
    assert qr.run(**call | {"lr": None}) == run and "keeps its lr=0.01" in caplog.text
    with pytest.raises(qr.InputError, match="limit was 40, now None"):
        qr.run(**call | {"limit": None})


def test_a_sweep_of_rows_in_memory_starts_over_when_it_is_overwritten(short):
    call = short | {"task": pd.read_csv(short["task"]), "max_steps": 1, "out": "sweep"}
    qr.sweep(**call)
    with counting_steps() as steps:
        qr.sweep(**call, overwrite=True)
    assert steps == [0]
