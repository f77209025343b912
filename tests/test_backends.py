"""A backend from outside the package is one class and one line."""

from pathlib import Path

import numpy as np
import pytest
import torch

import qresearch as qr
from qresearch.backends.base import LOOSE, Backend, Quantizer, check_agreement, stock_outputs
from qresearch.backends.table import BackendEntry, register_backend
from qresearch.models.loading import load_model, load_tokenizer, save_description
from qresearch.models.source import find_model

TEXTS = ["the good good", "was bad bad"]


def read_halves(source):
    model = source.skeleton().to_empty(device="cpu")
    with np.load(Path(source.location, "model.npz")) as stored:
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            tensor.data = torch.from_numpy(stored[name]).to(tensor.dtype)
    return model.eval()


def write_halves(job):
    model = load_model(job.source).eval()
    model.config.save_pretrained(job.out)
    save_description(job.out, load_tokenizer(job.source), job.source.saved)
    tensors = [*model.named_parameters(), *model.named_buffers()]
    np.savez(job.out / "model.npz", **{name: tensor.detach().half().numpy() for name, tensor in tensors})
    actual = stock_outputs(job.objective, read_halves(find_model(str(job.out))), job.probe)
    check_agreement("The archive", actual, stock_outputs(job.objective, model, job.probe), "Use int8.", LOOSE)


class NumpyBackend(Backend):
    """Weights in 16 bits, in a NumPy archive."""

    quantizer = Quantizer(write_halves)

    def __init__(self, source, objective, hardware, packing, runner):
        self.model = read_halves(source)
        self.network = objective.network(self.model, packing=False, matmul=None)

    def weights(self):
        return self.model


def test_a_backend_from_outside_goes_through_a_run_and_an_export(quick, registries):
    register_backend(BackendEntry("numpy", NumpyBackend, ("halves",), "model.npz"))
    run = qr.run(**quick | {"quantize": "halves"})
    dense, halves = (run.result["variants"][name] for name in ("dense", "halves"))
    assert halves["bytes"] == (run.path / "halves/model.npz").stat().st_size < 0.7 * dense["bytes"]
    assert halves["metrics"]["accuracy"] == dense["metrics"]["accuracy"]
    assert halves["examples_per_second"] > 0 and halves["latency_seconds"] > 0
    assert "halves" in run.report().save().read_text()

    exported = qr.export(run, "exported", "halves")
    for model in (qr.load(run, "halves"), qr.load(exported)):
        assert isinstance(model.backend, NumpyBackend)
        np.testing.assert_allclose(model.outputs(TEXTS), qr.load(run, "dense").outputs(TEXTS), atol=0.02)

    registries()
    with pytest.raises(qr.InputError, match="No backend can open"):
        qr.load(exported)
