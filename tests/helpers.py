import json
import os
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from transformers import TrainerCallback

import qresearch as qr
from qresearch.models.adapters import applied_weight
from qresearch.models.tokens import Tokens
from qresearch.runs.request import make_request
from qresearch.runs.resolve import resolve
from qresearch.runs.start import start_model
from qresearch.runs.train import training_job
from qresearch.sparsity.masks import prunable
from qresearch.training.fit import make_trainer
from qresearch.training.trainer import RaggedTrainer

AWKWARD = [
    *(
        text.encode()
        for text in ("", " ", "Good, BAD!!", "CAFÉ cafe\u0301 İß", "日本語 한국어 мир 😀", "go\u200bod\0\tbad")
    ),
    *(
        b"a[SEP]b [UNK] [MASK",
        b"good " * 150 + "the cat, мир [SEP] 42 was".encode() * 10,
        b"x" * 100,
        b"x" * 101,
        b"good\xff\xc3 \xe2\x82 bad\xf0\x9f",
        b"\xed\xa0\x80\xc0\xaf",
    ),
]
TEXTS = ["1 good good", "the was the 77 bad bad", "was", "5 the the the was was good"]


def program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return name


def slow_after(count, cases):
    """The first `count` cases are quick tests, and the others slow ones."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (at >= count)) for at, case in enumerate(cases)]


def pruned_weights(run, variant=None):
    return {name: applied_weight(layer) for name, layer in prunable(qr.load(run, variant).model).items()}


def zeros(run, variant=None):
    """Where the saved model's prunable weights are zero, in one flat tensor."""
    return torch.cat([(weight == 0).flatten() for weight in pruned_weights(run, variant).values()])


def share(flags):
    return flags.double().mean().item()


def assert_same_weights(first, second):
    torch.testing.assert_close(qr.load(first).model.state_dict(), qr.load(second).model.state_dict(), rtol=0, atol=0)


@contextmanager
def interrupted_after(step):
    """Ctrl-C arrives in the step that follows `step`."""
    compute_loss = RaggedTrainer.compute_loss

    def interrupting(self, *args, **kwargs):
        if self.state.global_step == step:
            raise KeyboardInterrupt
        return compute_loss(self, *args, **kwargs)

    with patch.object(RaggedTrainer, "compute_loss", interrupting), pytest.raises(KeyboardInterrupt):
        yield


@contextmanager
def counting_steps():
    """A list of the steps that this process trains, by their numbers."""
    training_step, steps = RaggedTrainer.training_step, []

    def counting(self, *args):
        steps.append(self.state.global_step)
        return training_step(self, *args)

    with patch.object(RaggedTrainer, "training_step", counting):
        yield steps


def spec_for(task, **parameters):
    return resolve(make_request(task, parameters))


def first_gradients(**parameters):
    """The gradients of a run's first step, whose rows must differ in length."""

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            found.update({name: value.grad.clone() for name, value in model.named_parameters()})

    spec, found = spec_for(**parameters, lazy_embeddings=False), {}
    start = start_model(spec.data, spec.model, spec.train, Path())
    job = training_job(spec.data, spec.model, spec.train, spec.prune, start)
    assert len(set(job.train.tokens.lengths)) > 2
    trainer = make_trainer(job, network := job.network(), 1, Path("scratch"), [], (0, 1))
    trainer.add_callback(Recorder())
    with network.running():
        trainer.train()
    return found


def random_tokens(lengths, segments=False):
    generator = np.random.default_rng(0)
    fields = {"input_ids": generator.integers(4, 100, sum(lengths))}
    fields |= {"token_type_ids": generator.integers(0, 2, sum(lengths))} if segments else {}
    return Tokens(fields, np.array(lengths), np.zeros(len(lengths), bool))


def padded(batch):
    lengths = batch["lengths"].tolist()
    rows = {name: row for name, row in batch.items() if name != "lengths"}
    rows["attention_mask"] = torch.ones(sum(lengths), dtype=torch.long)
    return {name: torch.nn.utils.rnn.pad_sequence(row.split(lengths), batch_first=True) for name, row in rows.items()}


def assert_ran_there(run, device):
    main = run.result["variants"][run.result["main"]]
    assert not run.result["failed"] and main["device"] == device.partition(":")[0]
    assert {parameter.device.type for parameter in qr.load(run, device=device).model.parameters()} == {main["device"]}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def write_lines(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def page(run):
    """The text of a run's rendered report."""
    return BeautifulSoup(run.report().save().read_text(), "html.parser").get_text(" ")
