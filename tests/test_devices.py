"""Runs on an accelerator: a stand-in, or with `make test-gpu` a real one."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import TEXTS, assert_ran_there, interrupted_after, slow_after
from stand_in import stand_in

import qresearch as qr
from qresearch.cli.main import main
from qresearch.models.hardware import detect_hardware, present_devices

CASES = [
    {"quantize": "int8,int4", "sparsity": 0.5, "pruning": "sparsegpt", "sparsity_curve": [0.9], "sensitivity": True},
    {"method": "lora", "sparsity": 0.5, "baseline": False, "class_weights": "balanced"},
    {"sparsity": 0.5, "pruning": "rigl", "prune_every": 1, "packing": False, "baseline": False},
    {"sparsity": 0.5, "pruning": "static", "prune_embeddings": True, "baseline": False},
    {"sparsity": 0.5, "pattern": "structured", "trim_vocabulary": True, "quantize": "int8"},
    {"pattern": "2:4", "pruning": "wanda", "quantize": "int4", "qat_steps": 2},
    {"model": "embbert-nano", "quantize": "int8"},
]


@pytest.fixture
def device(request):
    if real := request.config.getoption("device"):
        yield real
        return
    with stand_in():
        yield "mps"


@pytest.mark.parametrize("case", slow_after(2, CASES), ids=lambda case: "-".join(map(str, case.values())))
def test_a_classifier_runs_on_the_device_and_answers_as_on_the_cpu(quick, device, case):
    assert_ran_there(run := qr.run(**quick | {"max_steps": 4} | case, device=device), device)
    there, here = (qr.load(run, device=each).outputs(TEXTS) for each in (device, "cpu"))
    np.testing.assert_allclose(there, here, atol=1e-3)


@pytest.mark.slow
def test_the_other_objectives_run_on_the_device(toys, corpus, questions, ring, device):
    for given in (
        questions,
        corpus | {"model": toys("llama", head="causal"), "objective": "clm", "max_new_tokens": 2},
        corpus | {"model": toys(head="masked"), "objective": "mlm"},
        ring | {"method": "lora"},
    ):
        assert_ran_there(qr.run(**given | {"max_steps": 2}, device=device), device)


@pytest.mark.slow
def test_a_student_resumes_on_the_device(quick, dense, device):
    given = quick | {"epochs": 2, "teacher": dense.path, "distill_hidden": 0.5, "device": device}
    with interrupted_after(12):
        qr.run(**given)
    assert (run := qr.run(**given)).result["training"]["resumed_from_step"] == 10
    assert_ran_there(run, device)


def test_the_parts_work_where_the_model_is(dense, reviews, device):
    loaded = qr.load(dense, device=device)
    given = {"model": loaded.model, "tokenizer": loaded.tokenizer}
    before = qr.evaluate(**given, task=reviews)
    assert qr.evaluate(dense, reviews, device=device).score == before.score
    qr.prune(**given, sparsity=0.2, method="wanda", calibration=TEXTS)
    assert qr.evaluate(qr.quantize(**given, calibration=TEXTS, device=device), reviews).score > 0.9
    with pytest.raises(qr.InputError, match="those run on the CPU"):
        qr.load(dense, "int8", device=device)
    with pytest.raises(qr.InputError, match="but the model is on"):
        qr.evaluate(**given, task=reviews, device="cpu")


def test_the_stand_in_notices_a_tensor_that_is_left_behind():
    with stand_in():
        there = torch.ones(2, device="mps")
        assert (there * 2).device.type == "mps" and there.cpu().numpy().sum() == 2
        for fault in (lambda: there + torch.ones(2), there.numpy, there.double, lambda: torch.ones(2)[there.bool()]):
            with pytest.raises((RuntimeError, TypeError), match="the device"):
                fault()


def test_an_absent_device_is_refused_with_those_present(quick, dense, reviews, capsys):
    for call in (
        lambda: qr.run(**quick, device="cuda:99"),
        lambda: qr.load(dense, device="cuda:99"),
        lambda: qr.load(dense, "int8", device="cuda:99"),
        lambda: qr.quantize(dense, device="cuda:99"),
        lambda: qr.evaluate(dense, reviews, device="cuda:99"),
        lambda: qr.predict_file(dense, reviews, device="cuda:99"),
        lambda: qr.sweep(**quick, seed=[0, 1], device="cuda:99"),
        lambda: qr.shrink(reviews, model=quick["model"], max_drop=1, device="cuda:99"),
        lambda: qr.outliers(dense, device="cuda:99"),
    ):
        with pytest.raises(qr.InputError, match=f"no device 'cuda:99' here, only '{present_devices()[0]}'"):
            call()
    assert main(["predict", str(dense.path), str(reviews), "--device", "tpu"]) == 2 and not list(Path().iterdir())
    assert "no device 'tpu'" in capsys.readouterr().err


def test_the_device_is_no_part_of_a_runs_identity(dense):
    assert qr.run(**dense.result["config"] | {"device": "cpu"}) == dense


def test_a_gpu_that_torch_has_no_kernels_for_is_refused():
    gpu = {"is_available": lambda: True, "get_device_name": lambda _: "V100", "get_device_capability": lambda _: (7, 0)}
    with patch.multiple(torch.cuda, **gpu, get_arch_list=lambda: ["sm_70", "sm_90a"]):
        assert detect_hardware().gpu == "V100"
    with patch.multiple(torch.cuda, **gpu, get_arch_list=lambda: ["sm_75", "sm_100", "compute_120"]):
        with pytest.raises(qr.InputError, match="no kernels for the V100"):
            detect_hardware()
        assert detect_hardware("cpu").gpu is None
