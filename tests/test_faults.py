"""Kills, a full disk, too little memory, and no network."""

import errno
import os
import random
import signal
import socket
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same_weights
from huggingface_hub import constants
from kills import KINDS, kill_and_resume
from safetensors import SafetensorError

import qresearch as qr
from qresearch.models.hardware import Hardware
from qresearch.training import trainer


@pytest.mark.parametrize(
    ("kind", "sign"), [(kind, signal.SIGINT if kind == "dense" else signal.SIGKILL) for kind in KINDS]
)
@pytest.mark.slow
def test_a_run_that_is_killed_at_a_random_moment_ends_with_the_same_files(quick, tmp_path, kind, sign):
    parameters = quick | KINDS[kind] | {"quantize": "nf4"}
    assert any(kill_and_resume(parameters, tmp_path, random.Random(kind), [sign] * 8)), "every kill came too late"


def test_a_second_process_in_the_folder_is_refused_and_harms_nothing(quick):
    def intrude(event):
        if event["event"] == "evaluation":
            with pytest.raises(qr.InputError, match="Another process is working"):
                qr.run(**quick, out="run")
            refused.append(event["step"])

    refused = []
    assert qr.run(**quick, out="run", callbacks=intrude).result["training"]["resumed_from_step"] == 0
    assert refused == [0, 10, 20, 30]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), SafetensorError("I/O error: No space left on device")]
)
@pytest.mark.slow
def test_a_full_disk_costs_only_the_work_since_the_last_checkpoint(quick, error):
    def failing(tensors, path):
        if "step-20" in str(path):
            Path(path).write_bytes(b"half")
            raise error
        save_file(tensors, path)

    save_file = trainer.save_file
    with (
        patch.object(trainer, "save_file", failing),
        pytest.raises(qr.InputError, match="disk is full.*last checkpoint"),
    ):
        qr.run(**quick, out="run")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-10"]
    resumed = qr.run(**quick, out="run")
    assert resumed.result["training"]["resumed_from_step"] == 10
    assert_same_weights(resumed, qr.run(**quick))


def test_a_model_that_cannot_fit_is_warned_of_before_it_loads_and_its_folder_takes_another_try(quick, caplog):
    def loading(*_, **__):
        assert "will probably not fit" in caplog.text and "method='lora'" in caplog.text
        raise torch.OutOfMemoryError("out of memory")

    with (
        patch.object(Hardware, "free_bytes", return_value=1000),
        patch("qresearch.runs.start.load_model", loading),
        pytest.raises(qr.InputError, match="Lower batch_size"),
    ):
        qr.run(**quick, out="run")
    caplog.clear()
    assert qr.run(**quick, method="lora", max_steps=1, out="run").result["variants"] and "not fit" not in caplog.text


def test_without_a_network_a_cached_model_works_and_nothing_else_is_retried(quick):
    cached = quick | {"model": "google/bert_uncased_L-2_H-128_A-2", "max_steps": 1, "limit": 16, "method": "lora"}
    online = qr.run(**cached, out="online")
    with socket.socket() as deaf, patch("time.sleep", side_effect=SystemExit("paused to try again")):
        deaf.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        template = f"{hub}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        with (
            patch.multiple(constants, ENDPOINT=hub, HUGGINGFACE_CO_URL_TEMPLATE=template),
            patch.multiple("datasets.config", HF_ENDPOINT=hub),
            patch.dict(os.environ, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1"),
        ):
            assert_same_weights(online, qr.run(**cached, out="offline"))
            with pytest.raises(qr.InputError, match="Cannot open the model"):
                qr.run(**cached | {"model": "nobody/uncached"})
            with pytest.raises(qr.InputError, match="Hugging Face Hub"):
                qr.load_task("nobody/uncached")
