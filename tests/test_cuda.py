"""What no stand-in can show. `make test-gpu` runs these."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_ran_there, assert_same_weights, free_port, interrupted_after, padded, random_tokens

import qresearch as qr
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.networks import Classifier
from qresearch.models.toys import toy_model


@pytest.fixture
def device(request):
    if not (named := request.config.getoption("device") or "").startswith("cuda"):
        pytest.skip("make test-gpu runs this")
    return named


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize(
    "more",
    [
        {"method": "qlora"},
        {"method": "qlora", "bits": 8},
        {"optimizer": "paged_adamw_8bit"},
        {"optimizer": "adamw_8bit"},
        {"quantize": "bnb8,nf4"},
        {"gradient_checkpointing": True, "accumulate": 2, "epochs": 12},
        {"sparsity": 0.5, "pruning": "rigl", "prune_every": 2},
        {"sparsity": 0.5, "pruning": "gradual"},
    ],
    ids=str,
)
def test_half_precision_learns(quick, device, more, precision):
    assert_ran_there(run := qr.run(**quick | {"epochs": 6, "precision": precision} | more, device=device), device)
    assert run.result["training"]["precision"] in ("bf16", "fp16")
    assert all(variant["metrics"]["accuracy"] > 0.9 for variant in run.result["variants"].values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_half_precision_without_padding_is_as_near_to_fp32_as_the_stock_model(device, family, dtype):
    model, batch = (
        toy_model(family).to(device).eval(),
        random_tokens([70, 3, 1, 120, 9, 64]).batch(np.arange(6), device),
    )

    def with_gradients(logits):
        found = torch.autograd.grad(logits.float().square().sum(), list(model.parameters()))
        return torch.cat([part.float().flatten() for part in (logits, *found)])

    exact, classifier = with_gradients(model(**padded(batch)).logits), Classifier(model)
    with torch.autocast("cuda", dtype):
        stock = model(**padded(batch)).logits
        with classifier.running():
            ours = classifier(**batch)
    assert (with_gradients(ours) - exact).norm() < 3 * (with_gradients(stock) - exact).norm()


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
@pytest.mark.parametrize("more", [{}, {"method": "qlora"}, {"optimizer": "paged_adamw_8bit"}], ids=str)
def test_an_interrupted_run_gives_the_same_weights(quick, device, precision, more):
    given = quick | more | {"precision": precision, "select_by": "loss", "device": device}
    with interrupted_after(12):
        qr.run(**given, out="interrupted")
    assert_same_weights(qr.run(**given, out="interrupted"), qr.run(**given, out="whole"))


@pytest.mark.parametrize(
    "more", [{"device_map": "auto"}, {"device_map": "auto", "method": "qlora"}, {"compile": True}], ids=str
)
def test_a_device_map_and_the_compiler(quick, device, more):
    assert_ran_there(qr.run(**quick | more | {"precision": "auto"}), "cuda")


@pytest.mark.parametrize("model", ["static", "static-conv", "static-lstm", "slim"])
def test_students_start_and_learn_there(quick, dense, device, model):
    given = {"task": quick["task"], "teacher": dense.path, "augment": 2, "epochs": 8, "quantize": "int8,int4"}
    assert_ran_there(run := qr.run(**given, model=model, device=device), device)
    assert run.result["variants"]["int8"]["metrics"]["accuracy"] > 0.9


def test_two_workers_train_on_the_gpus_that_there_are(quick, device):
    for run in qr.sweep(**quick, seed=[0, 1], workers=2).runs:
        assert_ran_there(run, "cuda")


def test_two_processes_train_on_the_gpus_that_there_are(quick, device):
    given = quick | {"task": str(quick["task"]), "precision": "auto", "epochs": 6}
    runs = {"rigl": given | {"sparsity": 0.5, "pruning": "rigl"}, "qlora": given | {"method": "qlora"}}
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    script = Path(__file__).with_name("under_torchrun.py")
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *launch, script, json.dumps(runs)], check=True)
    for name in runs:
        assert_ran_there(run := qr.open_run(f"ranks/{name}"), "cuda")
        assert run.result["training"]["processes"] == 2
