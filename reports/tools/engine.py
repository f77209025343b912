"""The native engine beside our ONNX variants, OpenVINO, fastText and model2vec, from text to label, on one thread.

    OMP_NUM_THREADS=1 python -m reports.tools.engine RUN [RUN ...]

The runs are classifiers of one named task. Each enters with its `int8`, `int4` and `native`, and a pretrained encoder
also in OpenVINO. The other two are trained here. All three need `pip install ".[peers]"`, and are left out without it.
"""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import qresearch as qr
from qresearch.data.splits import sample_rows
from qresearch.data.task import inputs_of, labels_of
from qresearch.runs.record import Run
from qresearch.runs.request import make_request
from qresearch.runs.runner import spec_for
from qresearch.runs.spec import RunSpec
from reports.tools.rivals import RIVALS, Entry
from reports.tools.runtimes import RUNTIMES, open_runtime, save_runtimes, save_traced

ROUNDS = 7
ROUND_SECONDS = 0.1
TUNING_SECONDS = 30
TRAINING_THREADS = 12  # With one, fastText sometimes stops with "Encountered NaN".
ROWS_PER_LONG_ROW = 8
OPENVINO = "OpenVINO int8"


@dataclass(frozen=True)
class Contender:
    "`many` and `one` take a list of texts. They give labels, or their numbers."

    many: Callable[[list[str]], list]
    one: Callable[[list[str]], list]


def _openvino(run: Run, spec: RunSpec, folder: Path) -> Contender:
    source = qr.load(run, run.record.main)
    save_traced(source.model, source.tokenizer, source.about["max_length"], folder)
    save_runtimes(source.model, folder, inputs_of(sample_rows(spec.data.splits.train, 300, seed=0)), [OPENVINO])
    many, one = (open_runtime(OPENVINO, folder, 1, singly) for singly in (False, True))
    return Contender(lambda texts: many(texts).argmax(1).tolist(), lambda texts: one(texts).argmax(1).tolist())


def _rival(name: str, spec: RunSpec, folder: Path) -> Contender:
    splits = spec.data.splits
    entry = Entry(splits.train, splits.validation, spec.config.model, TUNING_SECONDS, TRAINING_THREADS, folder)
    predict = RIVALS[name](entry)

    def labels(texts: list[str]) -> list:
        return predict([(text,) for text in texts])

    return Contender(labels, labels)


def contenders(runs: list[Run], spec: RunSpec, scratch: str) -> dict[str, Contender]:
    entered = {}
    for run in runs:
        for variant in ("int8", "int4", "native"):
            if variant in run.record.variants:
                predict = qr.load(run, variant).predict
                entered[f"{run.path.name}, `{variant}`"] = Contender(predict, predict)
        model = qr.load(run, run.record.main).model
        if model.config.model_type == "bert" and RUNTIMES[OPENVINO].takes(model):
            entered[f"{run.path.name}, {OPENVINO}"] = _openvino(run, spec, Path(tempfile.mkdtemp(dir=scratch)))
    for name in filter(find_spec, ("fasttext", "model2vec")):
        entered[name] = _rival(name, spec, Path(tempfile.mkdtemp(dir=scratch)))
    return entered


def _seconds_per_row(contender: Contender, texts: list[str], singly: bool) -> float:
    "In CPU time, which another program's load changes least."
    began = time.process_time()
    if singly:
        for text in texts:
            contender.one([text])
    else:
        contender.many(texts)
    return (time.process_time() - began) / len(texts)


def race(entered: dict[str, Contender], texts: list[str], singly: bool) -> dict[str, float]:
    "Seconds per row, in each one's best round. They take turns, and a slow one gets fewer rows, from all lengths."
    ordered, rows = sorted(texts, key=len), {}
    for name, contender in entered.items():
        seconds = min(_seconds_per_row(contender, texts[:32], singly) for _ in range(2))
        step = min(math.ceil(seconds * len(texts) / ROUND_SECONDS), max(len(texts) // 32, 1))
        rows[name] = np.random.default_rng(0).permutation(ordered[step // 2 :: step]).tolist()
    rounds = [{name: _seconds_per_row(entered[name], rows[name], singly) for name in entered} for _ in range(ROUNDS)]
    return {name: min(each[name] for each in rounds) for name in entered}


def table(runs: list[Run]) -> str:
    "In Markdown. A long row is several test rows, joined."
    spec = spec_for(make_request(runs[0].record.config["task"], {}))
    test, names = spec.data.splits.test, qr.load(runs[0]).labels
    texts = inputs_of(test)
    long_texts = [" ".join(texts[at : at + ROWS_PER_LONG_ROW]) for at in range(0, len(texts), ROWS_PER_LONG_ROW)]
    lines = ["| | Accuracy | Short rows/s | Long rows/s | One short row (µs) |", "| --- | --- | --- | --- | --- |"]
    with tempfile.TemporaryDirectory() as scratch:
        entered = contenders(runs, spec, scratch)
        short, long, one = race(entered, texts, False), race(entered, long_texts, False), race(entered, texts, True)
        for name, contender in entered.items():
            numbers = [names.index(label) if isinstance(label, str) else label for label in contender.many(texts)]
            accuracy = 100 * np.mean(np.array(numbers) == labels_of(test))
            speeds = f"{1 / short[name]:,.0f} | {1 / long[name]:,.0f} | {1e6 * one[name]:,.0f}"
            lines.append(f"| {name} | {accuracy:.1f} | {speeds} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table([qr.open_run(path) for path in sys.argv[1:]]))
