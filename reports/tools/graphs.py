"""Hand-written graphs beside traced ones: a hand-written graph is code to maintain, so it must be a tenth faster
than what tracing gives."""

import time
from itertools import product
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from qresearch.backends.onnx.traced import traced_model
from qresearch.backends.onnx.written import written_model
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.tokens import ragged
from qresearch.models.toys import toy_model
from qresearch.quantization.schemes import plain_schemes, with_input_grids
from qresearch.serving.model import Runner

# Speed does not depend on what a model has learnt. So each is a classifier of MiniLM's size, with random weights and
# random tokens. Both graphs get the same `int8` schemes. EmbBERT is not among them: its convolution depends on the
# row's length, and cannot be traced.
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12}


def _model(architecture: str) -> PreTrainedModel:
    more: dict[str, Any] = {"num_key_value_heads": 4} if architecture == "llama" else {}
    more |= _MINILM | {ARCHITECTURES[architecture].neurons_setting: 1536}
    return toy_model(architecture, **more)


def graph_speeds(model: PreTrainedModel, threads: int, rounds: int, rows: int) -> dict[str, dict[str, list[float]]]:
    "Rows a second in each round, for `many rows` and `one row`, and for each graph."
    chance = np.random.default_rng(0)
    ids = [chance.integers(5, 150, length) for length in chance.integers(8, 48, rows)]
    schemes = with_input_grids(
        model.eval(), plain_schemes(model, 8), ragged([{"input_ids": row} for row in ids]), "fixed", False
    )
    graphs = {"hand-written": written_model(model, schemes, False), "traced": traced_model(model, schemes, False)}
    runners = {name: Runner(graph.SerializeToString(), threads) for name, graph in graphs.items()}
    found: dict[str, Any] = {work: {name: [] for name in graphs} for work in ("many rows", "one row")}
    for _, (work, speeds), (name, runner) in product(range(rounds + 1), found.items(), runners.items()):
        began = time.perf_counter()
        for call in [ids] if work == "many rows" else [[row] for row in ids]:
            runner.logits(call, call)
        speeds[name].append(len(ids) / (time.perf_counter() - began))
    return {work: {name: each[1:] for name, each in speeds.items()} for work, speeds in found.items()}


def race_graphs(architectures: tuple[str, ...], threads: int, rounds: int, rows: int) -> dict[str, Any]:
    return {name: graph_speeds(_model(name), threads, rounds, rows) for name in architectures}
