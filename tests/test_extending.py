"""What it costs to add a kind of task, and that no module asks which head it has."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import page

import qresearch as qr
from qresearch.config.parameters import Parameter
from qresearch.config.values import SHARE
from qresearch.models import heads
from qresearch.models.networks import Network


class BertForVoting(transformers.BertPreTrainedModel):
    """Each token votes on the labels, and a text's logits are the mean of the votes."""

    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config, add_pooling_layer=False)
        self.votes = torch.nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    @classmethod
    def from_config(cls, config, **_):
        return cls(config)


class Voter(Network):
    def blank(self, tokens):
        return np.zeros((len(tokens), self.model.config.num_labels), np.float32)

    def forward(self, lengths, **tokens):
        states, _ = self.states(lengths, tokens)
        return torch.stack([votes.mean(0) for votes in self.model.votes(states).split(lengths.tolist())])


class Voting(qr.Objective):
    head = heads.Head("voter", "a voter", BertForVoting, ("ForVoting",), Voter, labelled=True)
    metrics = ("accuracy",)
    parameters = {"label_smoothing": Parameter(0.0, SHARE, "For voting: the share of a label that goes to the others")}

    def loss(self, outputs, targets):
        smoothing = self.about["label_smoothing"]
        return torch.nn.functional.cross_entropy(outputs, targets, label_smoothing=smoothing, reduction="none")

    def name_targets(self, targets):
        return [self.labels[index] for index in targets]

    def decode(self, outputs):
        return [{"prediction": name} for name in self.name_targets(outputs.argmax(1))]

    def score(self, outputs, targets):
        return {"accuracy": np.mean(outputs.argmax(1) == targets)}


def test_an_objective_brings_its_own_head_and_parameter(quick, registries):
    qr.register_objective("voting", Voting)
    given = {
        "objective": "voting",
        "label_smoothing": "0.5",
        "sparsity": 0.3,
        "pattern": "structured",
        "quantize": "auto",
    }
    run = qr.run(**quick | given | {"epochs": 6, "baseline": False})

    variants = run.result["variants"]
    assert list(variants) == ["sparse", "bnb8"] and run.result["structure"]["after"]["heads"] == 3
    assert variants["sparse"]["metrics"]["accuracy"] > 0.9
    assert variants["sparse"]["metrics"]["loss"] > 0.56  # The entropy of 0.75 and 0.25, the smoothed label.
    assert run.result["config"]["label_smoothing"] == 0.5 and "The first predictions" in page(run)

    model = qr.load(run, "sparse")
    assert isinstance(model.model, BertForVoting)
    assert model.predict(["the good good", "the bad bad"]) == run.result["data"]["labels"][::-1]

    with pytest.raises(qr.InputError, match="label_smoothing is for voting"):
        qr.run(**quick, label_smoothing=0.5)
    with pytest.raises(qr.InputError, match="cannot be exported as int8"):
        qr.run(**quick | given | {"quantize": "int8"})

    registries()
    assert "label_smoothing" in page(qr.open_run(run.path))


def _is_a_head(node):
    node = node.func if isinstance(node, ast.Call) else node
    if isinstance(node, ast.Attribute) and node.attr == "name":
        node = node.value
    return getattr(node, "attr", getattr(node, "id", None)) in ("head", "head_of", "head_among")


def _names_a_head(node):
    constants = [name for name, value in vars(heads).items() if isinstance(value, heads.Head)]
    return any(
        getattr(part, "id", None) in constants or (isinstance(part, ast.Constant) and part.value in heads.HEADS)
        for part in ast.walk(node)
    )


def head_comparisons(code):
    """The lines that compare a head with a particular one."""
    lines = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            if any(map(_is_a_head, sides)) and any(map(_names_a_head, sides)):
                lines.append(node.lineno)
    return lines


def test_no_module_asks_which_head_it_has():
    examples = 'a.head == "span"\nhead_of(m) in (TAGGER,)\nhead.name != "causal"\na.head == b.head\na.head.per_text'
    assert head_comparisons(examples) == [1, 2, 3]
    lines = {file: head_comparisons(file.read_text("utf-8")) for file in Path(qr.__file__).parent.rglob("*.py")}
    assert {file: numbers for file, numbers in lines.items() if numbers} == {}
