"""A contender in the benchmark: one process for each, so that its peak memory is its own. It works one round when
told to, and waits."""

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

from qresearch.backends.predictor import Predictor
from qresearch.config.messages import quiet
from qresearch.config.parameters import Config
from qresearch.data.splits import sample_rows
from qresearch.data.task import inputs_of
from qresearch.models.loading import save_model
from qresearch.models.networks import Network
from qresearch.models.source import find_model
from qresearch.models.tokens import Tokens
from qresearch.objectives.reading import task_for
from qresearch.runs.learning import start_model, training_job
from qresearch.runs.plan import Plan, make_plan
from qresearch.runs.variants import make_quantized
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


# A round is a few steps, so its rows must stand for the whole training set. We take rows at even steps through the
# lengths. The peer that groups by length gets batches that its own sampler made of the whole set, at even steps
# through their widths, so it wastes as little padding as in a full epoch.
def _evenly(sizes: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(sizes, kind="stable")[((np.arange(count) + 0.5) * len(sizes) / count).astype(int)]


def typical_rows(lengths: np.ndarray, batch_size: int, steps: int, grouped: bool) -> np.ndarray:
    if not grouped:
        return _evenly(lengths, batch_size * steps)
    order = get_length_grouped_indices(lengths.tolist(), batch_size, generator=torch.Generator().manual_seed(0))
    batches = np.array(order[: len(order) // batch_size * batch_size]).reshape(-1, batch_size)
    return batches[_evenly(lengths[batches].max(1), steps)].ravel()


# A contender says once that it is ready. Then it waits for each turn, and reports the seconds that it took.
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
    if (status := Path("/proc/self/status")).exists():  # Unlike getrusage, this forgets the parent's memory.
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)


def _flops_per_row(network: Network, tokens: Tokens, backward: bool) -> float:
    "The operations in the matrix products that we really carry out."
    network.matmul = "default"  # The counter knows torch's own operators only.
    counter = FlopCounterMode(display=False)
    with counter, network.train(backward).running(), torch.set_grad_enabled(backward):
        for rows in tokens.sorted_batches(2048):
            outputs = network(**tokens.batch(rows, next(network.parameters()).device))
            if backward:
                outputs.sum().backward()
    return counter.get_total_flops() / len(tokens)


# Each works its rounds, and returns a way to count its operations if it is ours.
Count = Callable[[], float] | None


def _typical(plan: Plan, steps: int, grouped: bool = False) -> Any:
    assert plan.splits.train is not None and plan.config.batch_size is not None
    return plan.splits.train.select(
        typical_rows(plan.examples(plan.splits.train).tokens.lengths, plan.config.batch_size, steps, grouped)
    )


def _train_ours(plan: Plan, rounds: int, steps: int, scratch: Path) -> Count:
    plan = replace(plan, splits=replace(plan.splits, train=_typical(plan, steps)))
    job = training_job(plan, start_model(plan, plan.source, scratch))
    network = job.network()
    with network.running():
        plugins = [Progress(plan.hardware.device), _Rounds(len(job.train.tokens))]
        make_trainer(job, network, rounds * steps, scratch, plugins).train()
    if plan.config.method == "qlora":  # The counter cannot see into bitsandbytes' operators.
        return None
    return partial(_flops_per_row, network, job.train.tokens, backward=True)


def _train_stock(plan: Plan, rounds: int, steps: int, scratch: Path, at_its_best: bool) -> Count:
    plan = plan if at_its_best else replace(plan, config=replace(plan.config, precision="fp32"))
    rows = stock_rows(plan, _typical(plan, steps, grouped=at_its_best), padding=False if at_its_best else "max_length")
    stock_trainer(
        plan, rows, rounds * steps, scratch, {"train_sampling_strategy": "sequential"}, callbacks=[_Rounds(len(rows))]
    ).train()
    return None


def _train_peft(plan: Plan, rounds: int, steps: int, scratch: Path) -> Count:
    rows = _typical(plan, steps, grouped=True)
    stock_qlora(plan, rows, rounds * steps, scratch, callbacks=[_Rounds(len(rows))]).train()
    return None


def prepare_files(plan: Plan, folder: Path, with_int8: bool) -> list[str]:
    """What the contenders predict with. It is made beforehand, so that making it is not in their peak memory. Returns
    the names of the other runtimes that can take part."""
    save_model(folder / "dense", model := stock_model(plan), plan.tokenizer, plan.about)
    if not with_int8:
        return []
    for variant in ("int8", "int4"):
        make_quantized(plan, plan.saved(folder / "dense"), folder / variant)
    save_traced(model, plan.tokenizer, plan.about["max_length"], folder)
    return save_runtimes(model, folder, inputs_of(sample_rows(plan.splits.train, 300, seed=0)))


def _predict(file: str, singly: bool, plan: Plan, rounds: int, steps: int, folder: Path) -> Count:
    rows = sample_rows(plan.splits.test, (20 if singly else 80) * steps, seed=0)
    inputs, count = inputs_of(rows), None
    predict: Callable[[list], Any]
    if file == "stock":
        predict = partial(stock_logits, plan, stock_model(plan))
    elif file in RUNTIMES:
        predict = open_runtime(file, folder, plan.hardware.threads, singly)
    else:
        predictor = Predictor(find_model(str(folder / file)), device=plan.config.device)
        predict = predictor.predict
        if isinstance(predictor.network, Network):
            count = partial(_flops_per_row, predictor.network, plan.examples(rows).tokens, backward=False)
    for _ in range(rounds):
        began = _turn()
        for call in [[row] for row in inputs] if singly else [inputs]:
            predict(call)
        _done(began, len(inputs))
    return count


_INT8 = {"qresearch": "int8", "our int4": "int4", **{name: name for name in RUNTIMES}, "stock": "stock"}
INT8_WORK = {"int8 prediction": False, "int8 prediction of one row": True}
DENSE_WORK = {"prediction": False, "prediction of one row": True}
CHAT_WORK = "QLoRA for chat"
CONTENDERS: dict[str, dict[str, Callable[[Plan, int, int, Path], Count]]] = {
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
    config = Config(**asked["config"])
    with quiet():
        plan = make_plan(config, task_for(config))
        count = CONTENDERS[asked["work"]][asked["name"]](plan, asked["rounds"], asked["steps"], Path(asked["folder"]))
        _turn()
        _tell(peak_bytes=_peak_bytes(), flops_per_row=count and count())
