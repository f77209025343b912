"""Several processes: torchrun, local workers, Ray; and trackers."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import psutil
import pytest
import torch
from helpers import counting_steps, free_port, interrupted_after, zeros

import qresearch as qr
from qresearch.studies import workers
from qresearch.studies.shrink.candidates import candidates_for

pytestmark = pytest.mark.slow
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
TOKEN = secrets.token_hex()  # Ray reads it once in a process, so every cluster here has the same.


def test_two_processes_under_torchrun_give_the_weights_of_one(quick, toys):
    steady = toys(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    # The last batch of an epoch has one row, so one process gets none.
    shared = quick | {"task": str(quick["task"]), "model": steady, "select_by": "loss", "limit": 81, "batch_size": 8}
    runs = {
        "dense": shared | {"max_steps": 7, "accumulate": 2, "quantize": "int8", "qat_steps": 1, "calibration_rows": 8},
        "rigl": shared | {"max_steps": 6, "sparsity": 0.5, "pruning": "rigl", "prune_every": 2, "prune_end": 0.9},
        "gradual": shared | {"max_steps": 13, "method": "lora", "lora_dropout": 0, "sparsity": 0.5, "baseline": False},
    }
    runs["gradual"] |= {"prune_every": 100}
    # Long texts in windows, and pairs with a loss term that has parameters of its own.
    pd.read_csv(quick["task"]).assign(text_pair="was good").to_csv("pairs.csv", index=False)
    runs["windows"] = shared | {"max_steps": 3, "max_length": 8, "lazy_embeddings": True}
    runs["probe"] = shared | {"max_steps": 3, "task": "pairs.csv", "overlap_loss": 1, "gradient_checkpointing": True}
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    script = Path(__file__).with_name("under_torchrun.py")
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script, json.dumps(runs)]
    finished = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert finished.returncode == 0, finished.stderr
    first, second = (torch.load(f"seen-{rank}.pt") for rank in (0, 1))
    assert len(first["masks"]) == 2 and first["writes"] and not second["writes"]
    torch.testing.assert_close(first["masks"], second["masks"])
    for name, parameters in runs.items():
        one, two = qr.run(**parameters, out=f"alone/{name}"), qr.open_run(f"ranks/{name}")
        assert two.result["training"]["processes"] == 2 and not two.result["failed"]
        losses = ([entry["loss"] for entry in run.result["training"]["history"]] for run in (one, two))
        assert next(losses) == pytest.approx(next(losses), abs=1e-4)
        # A key's bias has no true gradient, so AdamW moves it by rounding noise alone.
        weights = (
            {key: value for key, value in qr.load(run).model.state_dict().items() if "key.bias" not in key}
            for run in (one, two)
        )
        torch.testing.assert_close(*weights, rtol=0, atol=2e-4)
        assert torch.equal(zeros(one), zeros(two))
    assert qr.open_run("ranks/gradual").result["training"]["resumed_from_step"] == 11


@pytest.fixture(scope="module")
def in_turn(quick, tmp_path_factory):
    """A sweep in this process, whose structured cells start from their twins; and its call."""
    call = quick | {
        "epochs": 0.5,
        "seed": [0, 1],
        "sparsity": [0, 0.5],
        "pattern": "structured",
        "calibration_rows": 16,
    }
    return qr.sweep(**call, out=tmp_path_factory.mktemp("runs")), call


def assert_same_scores(first, second):
    columns = ["seed", "sparsity", "variant", "score", "loss", "bytes"]
    pd.testing.assert_frame_equal(first.table[columns], second.table[columns], check_exact=True)


def spans(study, measuring):
    """When each run trained, or when it was finished and timed."""
    for run in study.runs:
        events = [json.loads(line) for line in (run.path / "events.jsonl").read_text().splitlines()]
        cut = max(index for index, event in enumerate(events) if event["event"] == "start")
        part = events[cut:] if measuring else events[:cut]
        yield part[0]["time"], part[-1]["time"]


def test_local_workers_give_the_same_scores_and_nothing_trains_while_a_run_is_timed(in_turn):
    with counting_steps() as steps:
        study = qr.sweep(**in_turn[1], workers=2)
    assert not steps and not study.failed
    assert_same_scores(study, in_turn[0])
    assert all(
        end < began or ended < start for start, end in spans(study, True) for began, ended in spans(study, False)
    )


def test_a_worker_that_dies_costs_its_own_job_alone():
    with workers._local(1, True) as spread:
        died, lived = spread(lambda code: os._exit(code) if code else os.getpid(), [(1,), (0,)])
    assert "Its process died" in died.why and isinstance(lived, int) and lived != os.getpid()


@pytest.fixture
def cluster():
    """On the loopback address, with a token of its own."""
    settings = QUIET | {"RAY_ADDRESS": f"127.0.0.1:{(port := free_port())}", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, patch.dict(os.environ, settings):
        flags = f"--head --block --port {port} --node-ip-address 127.0.0.1 --num-cpus 1 --include-dashboard false"
        flags += f" --disable-usage-stats --object-store-memory 100000000 --temp-dir {folder}"
        command = [Path(sys.executable).with_name("ray"), "start", *flags.split()]
        env = os.environ | {"PYTHONUNBUFFERED": "1"}
        head = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env)
        try:
            assert any("Ray runtime started" in line for line in head.stdout)
            yield
        finally:
            for process in [psutil.Process(head.pid), *psutil.Process(head.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


def test_a_sweep_and_a_search_on_ray_give_the_local_scores(in_turn, quick, cluster):
    searched = {name: value for name, value in quick.items() if name != "lr"} | {"max_steps": 4, "trials": 2}
    with counting_steps() as steps:
        study, search = (
            qr.sweep(**in_turn[1], backend="ray"),
            qr.search(**searched, backend="ray", out="ray", name="ray"),
        )
    assert not steps and not study.failed
    assert_same_scores(study, in_turn[0])
    assert list(search.table.score) == list(qr.search(**searched).table.score)


def test_shrink_trains_its_students_on_ray(quick, cluster):
    given = {name: value for name, value in quick.items() if name not in ("quantize", "sparsity_curve")}
    names = ("quantized", "static-conv 32")
    with (
        patch(
            "qresearch.studies.shrink.candidates_for",
            lambda *given: [it for it in candidates_for(*given) if it.name in names],
        ),
        counting_steps() as steps,
    ):
        found = qr.shrink(**given, max_steps=30, calibration_rows=16, max_drop=50, backend="ray")
    assert found.result["winner"]["candidate"] == "static-conv 32" and len(steps) == 30, (
        "only the baseline trained here"
    )


def test_trackers_get_the_losses_and_the_variants_scores_also_after_an_interruption(quick):
    uri = f"file:{Path('mlruns').resolve()}"
    env = QUIET | {"MLFLOW_TRACKING_URI": uri, "MLFLOW_ALLOW_FILE_STORE": "true", "WANDB_MODE": "offline"}
    env |= {
        name: str(Path("wandb-home").resolve()) for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    }
    with patch.dict(os.environ, env):
        import wandb
        from mlflow import MlflowClient
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        with interrupted_after(10):
            qr.run(**quick, report_to="mlflow", out="run")
        run = qr.run(**quick, report_to="tensorboard,mlflow,wandb", out="run")
        wandb.teardown()
        client, loss = MlflowClient(), run.result["variants"]["dense"]["metrics"]["loss"]
        (entry,) = client.search_runs([client.get_experiment_by_name("qresearch").experiment_id])
        assert entry.info.status == "FINISHED" and entry.data.metrics["dense/loss"] == loss
        assert len(client.get_metric_history(entry.info.run_id, "train/loss")) == 30
    assert EventAccumulator("run/tensorboard").Reload().Scalars("dense/loss")[0].value == pytest.approx(loss)
    (stored,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"dense/loss" in stored.read_bytes()
    assert qr.run(**quick, out="run") == run and not (qr.run(**quick).path / "trackers.json").exists()
