"""Hand-written ONNX graphs beside traced ones. One is code to maintain, so it must be a tenth faster.

Speed does not depend on the weights. So each model is a classifier of MiniLM's size, with random weights and random
tokens, and both graphs are quantized alike. EmbBERT is not among them: its convolution depends on the row's length, and
cannot be traced.
"""

import time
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

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12}


def _model(architecture: str) -> PreTrainedModel:
    more: dict[str, Any] = {"num_key_value_heads": 4} if architecture == "llama" else {}
    more |= _MINILM | {ARCHITECTURES[architecture].neurons_setting: 1536}
    return toy_model(architecture, **more)


def graph_speeds(model: PreTrainedModel, threads: int, rounds: int, rows: int) -> dict[str, dict[str, list[float]]]:
    "The throughput in each round, for `many rows` and `one row`, and for each graph."
    rng = np.random.default_rng(0)
    ids = [rng.integers(5, 150, length) for length in rng.integers(8, 48, rows)]
    tokens = ragged([{"input_ids": row} for row in ids])
    schemes = with_input_grids(model.eval(), plain_schemes(model, 8), tokens, "fixed", False)
    graphs = {"hand-written": written_model(model, schemes, False), "traced": traced_model(model, schemes, False)}
    runners = {name: Runner(graph.SerializeToString(), threads) for name, graph in graphs.items()}
    calls = {"many rows": [ids], "one row": [[row] for row in ids]}
    speeds: dict[str, dict[str, list[float]]] = {work: {name: [] for name in graphs} for work in calls}
    for turn in range(rounds + 1):
        for work, batches in calls.items():
            for name, runner in runners.items():
                began = time.perf_counter()
                for batch in batches:
                    runner.logits(batch, batch)
                if turn > 0:  # The first warms up.
                    speeds[work][name].append(rows / (time.perf_counter() - began))
    return speeds


def race_graphs(architectures: tuple[str, ...], threads: int, rounds: int, rows: int) -> dict[str, Any]:
    return {name: graph_speeds(_model(name), threads, rounds, rows) for name in architectures}
