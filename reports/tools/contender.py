"""One contender in the benchmark. Each has its own process, so that its peak memory is its own.

It says once that it is ready. Then it waits for each turn, works one round, and reports the seconds that it took. A
contender of ours also returns a way to count its operations.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers.trainer_pt_utils import get_length_grouped_indices

from qresearch.backends.native.backend import FAMILIES
from qresearch.backends.predictor import Predictor
from qresearch.config.messages import quiet
from qresearch.data.splits import sample_rows
from qresearch.data.task import inputs_of
from qresearch.models.loading import save_model
from qresearch.models.networks import Network
from qresearch.models.source import find_model
from qresearch.models.tokens import Tokens
from qresearch.runs.quantize import make_quantized
from qresearch.runs.request import make_request
from qresearch.runs.runner import spec_for
from qresearch.runs.spec import RunSpec
from qresearch.runs.start import start_model
from qresearch.runs.train import training_job
from qresearch.training.fit import make_trainer
from qresearch.training.monitor import Progress
from qresearch.training.plugin import Plugin
from reports.tools.peers import (
    stock_logits,
    stock_model,
    stock_qlora,
    stock_rows,
    stock_trainer,
)
from reports.tools.runtimes import RUNTIMES, open_runtime, save_runtimes, save_traced


def _evenly(sizes: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(sizes, kind="stable")[((np.arange(count) + 0.5) * len(sizes) / count).astype(int)]


def typical_rows(lengths: np.ndarray, batch_size: int, steps: int, grouped: bool) -> np.ndarray:
    """A round is a few steps, so its rows must stand for the whole training set: they are taken at even steps through
    the lengths. With `grouped`, they are batches that the stock sampler made of the whole set, at even steps through
    their widths, so they have as little padding as in a full epoch."""
    if not grouped:
        return _evenly(lengths, batch_size * steps)
    order = get_length_grouped_indices(lengths.tolist(), batch_size, generator=torch.Generator().manual_seed(0))
    batches = np.array(order[: len(order) // batch_size * batch_size]).reshape(-1, batch_size)
    return batches[_evenly(lengths[batches].max(1), steps)].ravel()


@cache
def _announce() -> None:
    _tell(ready=True)


def _turn() -> float:
    _announce()
    if not sys.stdin.readline():
        raise SystemExit
    return time.perf_counter()


def _tell(**facts: Any) -> None:
    print(json.dumps(facts), flush=True)


def _done(began: float, rows: int) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    _tell(seconds=time.perf_counter() - began, rows=rows)


class _Rounds(Plugin):
    "Each epoch over the typical rows is a round."

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.began = _turn()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        _done(self.began, self.rows)


def _peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():  # Unlike getrusage, this forgets the parent's memory.
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)


def _flops_per_row(network: Network, tokens: Tokens, backward: bool) -> float:
    "The operations in the matmuls that we really carry out."
    network.matmul = "default"  # The counter knows torch's own operators only.
    counter = FlopCounterMode(display=False)
    with counter, network.train(backward).running(), torch.set_grad_enabled(backward):
        for rows in tokens.sorted_batches(2048):
            outputs = network(**tokens.batch(rows, next(network.parameters()).device))
            if backward:
                outputs.sum().backward()
    return counter.get_total_flops() / len(tokens)


Count = Callable[[], float] | None


def _typical(spec: RunSpec, steps: int, grouped: bool = False) -> Any:
    assert spec.data.splits.train is not None and spec.config.batch_size is not None
    return spec.data.splits.train.select(
        typical_rows(spec.model.examples(spec.data.splits.train).tokens.lengths, spec.config.batch_size, steps, grouped)
    )


def _train_ours(spec: RunSpec, rounds: int, steps: int, scratch: Path) -> Count:
    data = replace(spec.data, splits=replace(spec.data.splits, train=_typical(spec, steps)))
    start = start_model(data, spec.model, spec.train, scratch)
    job = training_job(data, spec.model, spec.train, spec.prune, start)
    network = job.network()
    with network.running():
        plugins = [Progress(spec.model.hardware.device), _Rounds(len(job.train.tokens))]
        make_trainer(job, network, rounds * steps, scratch, plugins).train()
    if spec.train.quantizes_base:  # The counter cannot see into bitsandbytes' operators.
        return None
    return partial(_flops_per_row, network, job.train.tokens, backward=True)


def _train_stock(spec: RunSpec, rounds: int, steps: int, scratch: Path, at_its_best: bool) -> Count:
    if not at_its_best:
        spec = replace(spec, config=replace(spec.config, precision="fp32"))
    rows = stock_rows(spec, _typical(spec, steps, grouped=at_its_best), padding=False if at_its_best else "max_length")
    stock_trainer(
        spec, rows, rounds * steps, scratch, {"train_sampling_strategy": "sequential"}, callbacks=[_Rounds(len(rows))]
    ).train()
    return None


def _train_peft(spec: RunSpec, rounds: int, steps: int, scratch: Path) -> Count:
    rows = _typical(spec, steps, grouped=True)
    stock_qlora(spec, rows, rounds * steps, scratch, callbacks=[_Rounds(len(rows))]).train()
    return None


def prepare_files(spec: RunSpec, folder: Path, with_int8: bool) -> list[str]:
    """What the contenders predict with. It is made beforehand, so that making it is not in their peak memory. Returns
    the names of the other runtimes that can take part."""
    model = stock_model(spec)
    save_model(folder / "dense", model, spec.model.tokenizer, dict(spec.model.objective.about))
    if not with_int8:
        return []
    for variant in ("int8", "int4"):
        make_quantized(spec, spec.model.saved(folder / "dense"), folder / variant)
    save_traced(model, spec.model.tokenizer, spec.model.objective.about["max_length"], folder)
    names = save_runtimes(model, folder, inputs_of(sample_rows(spec.data.splits.train, 300, seed=0)))
    if model.config.model_type not in FAMILIES:
        return names
    make_quantized(spec, spec.model.saved(folder / "dense"), folder / "native")
    return [*names, NATIVE]


def _predict(file: str, singly: bool, spec: RunSpec, rounds: int, steps: int, folder: Path) -> Count:
    rows = sample_rows(spec.data.splits.test, (20 if singly else 80) * steps, seed=0)
    inputs = inputs_of(rows)
    count = None
    predict: Callable[[list], Any]
    if file == "stock":
        predict = partial(stock_logits, spec, stock_model(spec))
    elif file in RUNTIMES:
        predict = open_runtime(file, folder, spec.model.hardware.threads, singly)
    else:
        predictor = Predictor(find_model(str(folder / file)), device=spec.config.device)
        predict = predictor.predict
        if isinstance(predictor.network, Network):
            count = partial(_flops_per_row, predictor.network, spec.model.examples(rows).tokens, backward=False)
    for _ in range(rounds):
        began = _turn()
        for call in [[row] for row in inputs] if singly else [inputs]:
            predict(call)
        _done(began, len(inputs))
    return count


NATIVE = "our native"
_INT8 = {
    "qresearch": "int8",
    "our int4": "int4",
    NATIVE: "native",
    **{name: name for name in RUNTIMES},
    "stock": "stock",
}
INT8_WORK = {"int8 prediction": False, "int8 prediction of one row": True}
DENSE_WORK = {"prediction": False, "prediction of one row": True}
CHAT_WORK = "QLoRA for chat"
CONTENDERS: dict[str, dict[str, Callable[[RunSpec, int, int, Path], Count]]] = {
    "training": {
        "qresearch": _train_ours,
        "Trainer at its best": partial(_train_stock, at_its_best=True),
        "padded Trainer": partial(_train_stock, at_its_best=False),
    },
    CHAT_WORK: {"qresearch": _train_ours, "Trainer with peft": _train_peft},
    **{
        work: {"qresearch": partial(_predict, "dense", singly), "stock": partial(_predict, "stock", singly)}
        for work, singly in DENSE_WORK.items()
    },
    **{
        work: {name: partial(_predict, file, singly) for name, file in _INT8.items()}
        for work, singly in INT8_WORK.items()
    },
}


def contend(job: str) -> None:
    "A contender's process. `job` is JSON with its `config`, `work`, `name`, `rounds`, `steps` and `folder`."
    asked = json.loads(job)
    with quiet():
        spec = spec_for(make_request(None, asked["config"]))
        count = CONTENDERS[asked["work"]][asked["name"]](spec, asked["rounds"], asked["steps"], Path(asked["folder"]))
        _turn()
        _tell(peak_bytes=_peak_bytes(), flops_per_row=count() if count else None)
