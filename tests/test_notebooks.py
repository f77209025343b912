"""The other two doors: papermill and the command line."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import papermill
import pytest
from conftest import ROOT
from forks import ForkedPython
from helpers import write_lines
from sync_parameters import GENERATED

import qresearch as qr
from qresearch.cli.main import execute_report, main
from qresearch.config.parameters import PARAMETERS
from qresearch.models.toys import save_toy

PROGRAMS = Path(sys.executable).parent


def command(name, *arguments):
    # A kernel that sees it is under pytest stops copying its error stream to the terminal.
    env = {key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"}
    return subprocess.run([PROGRAMS / name, *map(str, arguments)], capture_output=True, text=True, env=env)


def through_papermill(notebook, **parameters):
    flags = [part for name, value in parameters.items() for part in ("-p", name, value)]
    return command("papermill", ROOT / "nbs" / notebook, "out.ipynb", *flags)


@pytest.mark.slow
def test_papermill_renders_the_default_report_on_real_rte(real_data, toys):
    finished = through_papermill("train.ipynb", task="rte", data=real_data, model=toys(), limit=40, epochs=1)
    assert finished.returncode == 0, finished.stderr
    (folder,) = Path("runs").iterdir()
    result = qr.open_run(folder).result
    assert list(result["variants"]) == ["dense", "int8"] and len(result["sparsity_curve"]["points"]) == 6
    assert "Pruned in one shot" in (folder / "report.html").read_text() and "remaining" in finished.stderr


@pytest.mark.slow
def test_papermill_refuses_a_misspelt_parameter_before_training():
    finished = through_papermill("train.ipynb", sparsty=0.9)
    assert finished.returncode != 0 and "Did you mean 'sparsity'" in finished.stderr and not Path("runs").exists()


def test_papermill_and_the_manual_list_every_parameter():
    listed = command("papermill", "--help-notebook", ROOT / "nbs/train.ipynb").stdout
    assert re.findall(r"^  (\w+): ", listed, re.MULTILINE) == ["config", *PARAMETERS, "overwrite"]
    for file, generate in GENERATED.items():
        assert (ROOT / file).read_text(encoding="utf-8") == generate(), "Run `make export`."


@pytest.mark.slow
def test_the_command_line_resumes_after_ctrl_c_and_fine_tunes_a_real_model_beyond_chance(capsys):
    flags = "train --task sample --model google/bert_uncased_L-2_H-128_A-2 --quantize nf4 --sparsity-curve none"
    flags = f"{flags} --precision fp32 --epochs 12".split()
    with subprocess.Popen(
        [PROGRAMS / "qresearch", *flags],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A job in the background ignores it.
    ) as process:
        assert any(line.startswith("Epoch 2") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 130 and "same command resumes" in said and "Traceback" not in said
    assert main(flags) == 0 and (report := Path(capsys.readouterr().out.strip())).is_file()
    result = qr.open_run(report.parent).result
    assert result["training"]["resumed_from_step"] > 0
    assert result["variants"]["dense"]["interval"][0] > result["chance"] + 0.15


def test_the_command_line_gives_the_message_without_a_traceback():
    finished = command("qresearch", "train", "--task", "missing.csv")
    assert finished.returncode == 2 and "Traceback" not in finished.stderr
    assert "qresearch: There is no file or folder missing.csv" in finished.stderr


@pytest.mark.slow
def test_the_benchmark_runs_every_contender(toys, reviews):
    small = {"rounds": 2, "steps": 1, "epochs": 1, "seeds": "0,1", "decoder": "none", "precision": "fp32"}
    talk = write_lines("talk.jsonl", [{"prompt": "?" * size, "completion": "yes"} for size in range(1, 31)])
    small |= {"chat_tasks": talk, "chat_model": toys("llama", head="causal")}
    small |= {"model": toys(), "score_model": toys(), "tasks": reviews, "score_tasks": reviews, "graphs": "bert"}
    # Here, and not in a kernel, its interpreters can be forked.
    with patch("reports.tools.benchmark.subprocess", Mock(Popen=ForkedPython)):
        execute_report("benchmark", small)
    result = json.loads(Path("runs/benchmark/benchmark.json").read_text())
    assert {len(found["speeds"]) for race in result["races"] for found in race["contenders"].values()} == {2}
    assert len(result["races"]) == 6 and len(result["races"][-1]["contenders"]) >= 4 and result["graphs"]["bert"]
    training, _, prediction = (race["contenders"]["qresearch"]["flops_per_row"] for race in result["races"][:3])
    assert 2 < training / prediction < 5, "a backward pass costs about two forward ones"
    assert "noise of 2 seeds" in Path("runs/benchmark/benchmark.html").read_text()


@pytest.mark.slow
def test_the_tour_runs(toys):
    Path("settings.ini").write_text(f"[DEFAULT]\nmodel = {toys()}\nmax_steps = 3\nprecision = fp32\n")
    Path("tour.ipynb").write_text((ROOT / "nbs/index.ipynb").read_text().replace("minutes=0.5", "minutes=0.01"))
    shown = json.dumps(papermill.execute_notebook("tour.ipynb", "out.ipynb", progress_bar=False).cells)
    assert all(words in shown for words in ("the commonest label", "that of the seeds", "The search took"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "words"),
    [
        ("by_hand", "name", "became a folder"),
        ("own_method", "model", "spread"),
    ],
)
def test_a_tutorial_runs(toys, name, model, words):
    given = {model: toys(), "max_steps": 2} | ({"seeds": [0, 1]} if name == "own_method" else {})
    executed = papermill.execute_notebook(ROOT / f"nbs/tutorials/{name}.ipynb", "out.ipynb", given, progress_bar=False)
    assert words in json.dumps([cell.outputs for cell in executed.cells if cell.cell_type == "code"][-1])


@pytest.mark.slow
def test_the_first_tutorial_runs():
    toy = save_toy(Path("toy"))
    Path("toy/modules.json").write_text("[]")  # Now it passes for a sentence embedder.
    given = {"model": toy, "dataset": "sample", "names": ["account", "billing", "delivery"], "later_name": "product"}
    given |= {"first_labels": 24, "later_labels": 8, "min_precision": 0.05}
    executed = papermill.execute_notebook(
        ROOT / "nbs/tutorials/from_names.ipynb", "out.ipynb", given, progress_bar=False
    )
    assert "lacks the classes" in json.dumps([cell.outputs for cell in executed.cells if cell.cell_type == "code"][-1])


@pytest.mark.parametrize(
    ("study", "flags", "words"),
    [
        ("sweep", "--seed 0,1 --quantize none --sparsity-curve none --max_steps 2", "2 runs on reviews"),
        ("search", "--space lr=1e-3..1e-2 --trials 2 --max-steps 1", "The best of 2 trials"),
        ("shrink", "--max-bytes 1 --minutes 1e-6 --max-steps 2", "Nothing met the budget"),
    ],
)
def test_the_command_line_runs_a_studys_notebook(toys, reviews, capsys, study, flags, words):
    assert main([study, "--task", str(reviews), "--model", toys(), "--precision", "fp32", *flags.split()]) == 0
    assert words in Path(capsys.readouterr().out.strip()).read_text()
