"""The two promises: programs keep working, and what users stored keeps opening."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import papermill
import pytest
from conftest import ROOT
from helpers import counting_steps

import qresearch as qr

STORED = ROOT / "tests/stored"
PROGRAMS = [STORED / "program.py", STORED / "library.py"]


@pytest.fixture(params=sorted(folder.name for folder in STORED.glob("format-*")))
def expected(request):
    shutil.copytree(STORED / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_answers_as_it_did_and_its_call_returns_it(expected):
    for variant, outputs in expected["outputs"].items():
        np.testing.assert_allclose(qr.load("run", variant).outputs(expected["texts"]), outputs, atol=2e-3)
    with counting_steps() as steps:
        run = qr.run(**expected["calls"]["run"], out="run")
        assert qr.run(**run.result["config"]) == run
    assert not steps and "sparse has" in run.report().save().read_text()


def test_a_stored_cascade_answers_as_it_did():
    expected = json.loads((STORED / "cascade/expected.json").read_text())
    outputs = qr.load(STORED / "cascade/cascade").outputs(expected["texts"])
    np.testing.assert_allclose(outputs, expected["outputs"], atol=2e-3)


@pytest.mark.parametrize("proposer", ["transe", "reranker"])
def test_a_stored_run_on_a_graph_answers_as_it_did_and_its_call_returns_it(proposer):
    """The run whose candidates are TransE's is from 7b6c15a."""
    shutil.copytree(STORED / "graphs", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert qr.load(proposer).predict_details(expected["queries"]) == expected["answers"][proposer]
    with counting_steps() as steps:
        run = qr.run(**expected["call"], out=proposer)
    assert not steps and "TransE alone" in run.report().save().read_text()


def test_a_stored_checkpoint_resumes(expected):
    assert qr.run(**expected["calls"]["unfinished"], out="unfinished").result["training"]["resumed_from_step"] == 4


def test_stored_studies_open_and_their_calls_train_nothing(expected):
    for kind in ("sweep", "search", "shrink"):
        study = qr.open_study(kind)
        assert len(study.table) > 0 and f"qr.{kind}(" in study.report().save().read_text()
    with counting_steps() as steps:
        for kind in ("sweep", "search", "shrink"):
            before = qr.open_study(kind).table
            assert getattr(qr, kind)(**expected["calls"][kind], out=kind).table.equals(before)
    assert not steps


def test_a_newer_format_is_refused_and_left_alone(expected):
    for name in (
        "run/result.json",
        "run/run.json",
        "sweep/study.json",
        "unfinished/run.json",
        "run/int8/qresearch.json",
    ):
        Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format": 99}))
    for refused in (
        lambda: qr.open_run("run"),
        lambda: qr.load("run"),
        lambda: qr.load("run/int8"),
        lambda: qr.open_study("sweep"),
        lambda: qr.sweep(**expected["calls"]["sweep"], out="sweep"),
        lambda: qr.run(**expected["calls"]["unfinished"], out="unfinished"),
    ):
        with pytest.raises(qr.InputError, match="has format 99.*Upgrade qresearch"):
            refused()
    assert Path("unfinished/checkpoints/step-4").is_dir()


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda file: file.stem)
def test_a_released_program_runs(program, registries):
    shutil.copytree(STORED / "format-1", ".", dirs_exist_ok=True)
    runpy.run_path(str(program))


def test_the_programs_use_every_public_name():
    assert {name for file in PROGRAMS for name in re.findall(r"\bqr\.(\w+)", file.read_text())} == set(qr.__all__)


def test_released_parameters_keep_their_names_and_defaults():
    released = json.loads((STORED / "parameters.json").read_text())
    assert released["defaults"].items() <= qr.Config().to_dict().items()
    for notebook, names in released["notebooks"].items():
        assert set(names) <= set(papermill.inspect_notebook(str(ROOT / "nbs" / notebook)))
