"""The benchmark: ours and the peers, taking turns in one run, so that a noisy machine treats them alike."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qresearch.backends.onnx.export import export_obstacle
from qresearch.config.errors import InputError
from qresearch.config.files import digest, read_json, write_json
from qresearch.config.messages import quiet, say
from qresearch.config.parameters import BARE, DEFAULT_MODEL
from qresearch.config.settings import make_config
from qresearch.config.values import SWITCH, TEXT, choice, several, whole_number
from qresearch.data.assembly import LABEL_KINDS
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.hardware import DTYPES, Hardware, restoring_process, usable_threads
from qresearch.models.kernels import onednn_product
from qresearch.models.layers import is_causal
from qresearch.models.tiny import TINY
from qresearch.objectives.lm.chat import Chat
from qresearch.objectives.lm.modelling import GENERATIVE_MODEL
from qresearch.objectives.reading import task_for
from qresearch.report.page import Report
from qresearch.runs.experiment import run_task
from qresearch.runs.plan import Plan, make_plan
from qresearch.studies.settings import analysis_folder, split_settings, write_analysis
from reports.tools.benchmark_page import benchmark_report
from reports.tools.common import repeating_call
from reports.tools.contender import CHAT_WORK, CONTENDERS, DENSE_WORK, INT8_WORK, prepare_files
from reports.tools.graphs import race_graphs
from reports.tools.peers import stock_score
from reports.tools.runtimes import RUNTIMES

CLONE = Path(__file__).parents[2]


# Nearly all the work is matrix products, so the machine's best rate on one large product bounds every contender.
def matmul_ceiling(hardware: Hardware, precision: str) -> float:
    "Operations a second: the best of ten tries, with the best kernel."
    size = 8192 if hardware.kind == "cuda" else 1536
    first, second = torch.randn(2, size, size, device=hardware.device).to(DTYPES[precision])
    kernels: list[Callable] = [
        torch.nn.functional.linear,
        *([onednn_product] if hardware.matmul == "onednn" and precision == "fp32" else []),
    ]
    seconds = []
    for kernel in kernels * 10:
        began = time.perf_counter()
        kernel(first, second)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


# Once all have loaded, only one contender runs at a time. The first round warms up, and is not counted.
def _ask(process: subprocess.Popen) -> dict[str, Any]:
    assert process.stdin is not None
    process.stdin.write("go\n")
    process.stdin.flush()
    return _listen(process)


def _listen(process: subprocess.Popen) -> dict[str, Any]:
    assert process.stdout is not None
    for line in process.stdout:
        if line.startswith('{"'):
            return json.loads(line)
    raise RuntimeError(f"A contender stopped with code {process.wait()}; its error is above.")


def race(plan: Plan, work: str, names: list[str], rounds: int, steps: int, folder: str) -> dict[str, dict[str, Any]]:
    "For each contender its `speeds` in rows a second, `peak_bytes` and `flops_per_row`."
    start = (
        f"import logging, sys; sys.path.append({str(CLONE)!r}); logging.getLogger('qresearch').setLevel('WARNING'); "
        "from reports.tools.contender import contend; contend(sys.argv[1])"
    )
    with ExitStack() as stack:
        processes, speeds = {}, {name: list[float]() for name in names}
        for name in speeds:
            job = {"config": plan.config.to_dict(), "work": work, "name": name, "rounds": rounds + 1, "steps": steps}
            command = [sys.executable, "-c", start, json.dumps(job | {"folder": folder})]
            processes[name] = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
        for process in processes.values():
            _listen(process)
        for _ in range(rounds + 1):
            for name, process in processes.items():
                timed = _ask(process)
                speeds[name].append(timed["rows"] / timed["seconds"])
        say("; ".join(f"{name}: {statistics.median(found[1:]):,.1f} rows/s" for name, found in speeds.items()))
        return {name: {"speeds": speeds[name][1:]} | _ask(process) for name, process in processes.items()}


# Speed is worth nothing if it costs quality, so both paths also do whole runs over several seeds. Those are long, so
# they use a small model unless told otherwise, and are kept under `out`.
def paired_scores(plan: Plan, out: Path) -> dict[str, float]:
    ours = run_task(plan.config, plan.task, out).result
    file = out / f"stock-{digest([ours['config'], plan.task.fingerprint], 8)}.json"
    if not file.exists():
        say(f"Training the stock Trainer on {plan.task.name}, seed {plan.config.seed}")
        with tempfile.TemporaryDirectory() as scratch:
            write_json(file, {"score": stock_score(plan, Path(scratch))})
    return {"qresearch": ours["variants"]["dense"]["metrics"][plan.metric], "stock": read_json(file)["score"]}


_SETTINGS: dict[str, tuple[Any, Any]] = {
    "tasks": ("rte,emotion", several(TEXT)),
    "decoder": ("EleutherAI/pythia-70m-deduped", several(TEXT)),
    "chat_tasks": ("gsm8k", several(TEXT)),
    "chat_model": (GENERATIVE_MODEL, TEXT),
    "training_only": (False, SWITCH),
    "prediction_only": (False, SWITCH),
    "graphs": ((), several(choice(*ARCHITECTURES))),
    "rounds": (5, whole_number(1)),
    "steps": (3, whole_number(1)),
    "score_tasks": ("rte,mrpc", several(TEXT)),
    "score_model": ("google/bert_uncased_L-2_H-128_A-2", TEXT),
    "seeds": ("0,1,2", several(whole_number(0), 1)),
}


def _plan(parameters: dict[str, Any], **more: Any) -> Plan:
    plain: dict[str, Any] = {"batch_size": 32, "max_length": 128, "overlap_loss": 0, "model": DEFAULT_MODEL} | BARE
    plain["head_start"] = "random"  # Both sides start alike.
    config = make_config(**(plain | parameters | more))
    task = task_for(config)
    if task.objective not in (*LABEL_KINDS, config.objective):
        raise InputError(f"{task.name} is a task for {task.objective}. Name one for classification or regression.")
    if config.model in TINY:
        raise InputError(f"The peers need a checkpoint, and {config.model} has none. Name a pretrained model.")
    return make_plan(replace(config, out=None), task)


def _prepare_races(plan: Plan, folder: Path, only: str | None) -> dict[str, list[str]]:
    "Make in `folder` the files for the races that `plan` can enter, and name their contenders."
    works, runtimes = [CHAT_WORK] if isinstance(plan.objective, Chat) else ["training"] * (only != "prediction"), []
    if only != "training" and CHAT_WORK not in works:
        skeleton = plan.source.skeleton()  # The peers cannot trace a decoder's cache.
        runtimes = prepare_files(plan, folder, not is_causal(skeleton) and not export_obstacle(skeleton, True))
        works += [*DENSE_WORK, *(INT8_WORK if runtimes else ())]
    return {work: [name for name in CONTENDERS[work] if name in runtimes or name not in RUNTIMES] for work in works}


def _races(plan: Plan, settings: dict[str, Any]) -> list[dict[str, Any]]:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        only = next((work for work in ("training", "prediction") if settings[f"{work}_only"]), None)
        for work, names in _prepare_races(plan, Path(folder), only).items():
            say(f"Timing {work} of {plan.config.model} on {plan.task.name}")
            precision = "fp32" if "prediction" in work else plan.hardware.precision(plan.config.precision)
            about: dict[str, Any] = {"work": work, "task": plan.task.name, "model": Path(plan.source.location).name}
            about |= {"precision": precision, "ceiling": matmul_ceiling(plan.hardware, precision)}
            found.append(about | {"contenders": race(plan, work, names, settings["rounds"], settings["steps"], folder)})
    return found


@restoring_process()
def benchmark(**parameters: Any) -> Report:
    """Time training and prediction beside stock transformers, and compare their scores. `nbs/benchmark.ipynb` lists the
    parameters."""
    call = repeating_call(benchmark, parameters)
    settings, parameters = split_settings(
        parameters, _SETTINGS, ["model", "data", "epochs", "precision", "device", "out"]
    )
    parameters, out = analysis_folder(parameters, "benchmark")
    plan_for = partial(_plan, parameters)
    with quiet():
        timed = [plan_for(task=task) for task in settings["tasks"]]
        timed += [
            plan_for(task=task, model=decoder) for decoder in settings["decoder"] for task in settings["tasks"][-1:]
        ]
        chat = {"objective": "chat", "method": "qlora", "batch_size": 4, "max_length": None}
        timed += [plan_for(task=task, model=settings["chat_model"], **chat) for task in settings["chat_tasks"]]
        scored = [
            [plan_for(task=task, seed=seed, model=settings["score_model"]) for seed in settings["seeds"]]
            for task in settings["score_tasks"]
        ]
        races = [found for plan in timed for found in _races(plan, settings)]
        races.sort(key=lambda found: list(CONTENDERS).index(found["work"]))
        graphs = race_graphs(settings["graphs"], usable_threads(), settings["rounds"], 40 * settings["steps"])
        scores = [
            {
                "task": plans[0].task.name,
                "model": Path(plans[0].source.location).name,
                "metric": plans[0].metric,
                "epochs": plans[0].config.epochs,
                "seeds": [paired_scores(plan, out) for plan in plans],
            }
            for plans in scored
        ]
    result = write_analysis(
        out / "benchmark.json",
        call,
        parameters.get("device"),
        settings=settings,
        races=races,
        graphs=graphs,
        scores=scores,
    )
    return benchmark_report(result, out / "benchmark.html")
