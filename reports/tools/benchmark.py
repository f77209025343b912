"""Our speed and scores beside those of other libraries. They take turns, so a noisy machine treats them alike."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qresearch.backends.onnx.export import export_obstacle
from qresearch.config.errors import InputError
from qresearch.config.files import digest, read_json, write_json
from qresearch.config.messages import quiet, say
from qresearch.config.parameters import BARE, DEFAULT_MODEL
from qresearch.config.values import SWITCH, TEXT, choice, several, whole_number
from qresearch.data.assembly import LABEL_KINDS
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.hardware import DTYPES, Hardware, restoring_process, usable_threads
from qresearch.models.kernels import onednn_product
from qresearch.models.layers import is_causal
from qresearch.models.tiny import TINY
from qresearch.objectives.lm.chat import Chat
from qresearch.objectives.lm.modelling import GENERATIVE_MODEL
from qresearch.report.page import Report
from qresearch.runs.request import make_request
from qresearch.runs.resolve import request_of
from qresearch.runs.runner import run_request, spec_for
from qresearch.runs.spec import RunSpec
from qresearch.studies.settings import analysis_folder, split_settings, write_analysis
from reports.tools.benchmark_page import benchmark_report
from reports.tools.common import repeating_call
from reports.tools.contender import CHAT_WORK, CONTENDERS, DENSE_WORK, INT8_WORK, NATIVE, prepare_files
from reports.tools.graphs import race_graphs
from reports.tools.peers import stock_score
from reports.tools.runtimes import RUNTIMES

CLONE = Path(__file__).parents[2]


def matmul_ceiling(hardware: Hardware, precision: str) -> float:
    """Operations per second on one large matmul: the best of ten tries, with the best kernel. Nearly all the work is
    matmuls, so this bounds every contender."""
    size = 8192 if hardware.kind == "cuda" else 1536
    first, second = torch.randn(2, size, size, device=hardware.device).to(DTYPES[precision])
    kernels: list[Callable] = [torch.nn.functional.linear]
    if hardware.matmul == "onednn" and precision == "fp32":
        kernels.append(onednn_product)
    seconds = []
    for kernel in kernels * 10:
        began = time.perf_counter()
        kernel(first, second)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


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


def race(spec: RunSpec, work: str, names: list[str], rounds: int, steps: int, folder: str) -> dict[str, dict[str, Any]]:
    """For each contender its `speeds` in rows per second, `peak_bytes` and `flops_per_row`. Once all have loaded, only
    one runs at a time. The first round warms up, and is not counted."""
    start = (
        f"import logging, sys; sys.path.append({str(CLONE)!r}); logging.getLogger('qresearch').setLevel('WARNING'); "
        "from reports.tools.contender import contend; contend(sys.argv[1])"
    )
    with ExitStack() as stack:
        processes = {}
        speeds: dict[str, list[float]] = {name: [] for name in names}
        for name in speeds:
            job = {"config": spec.config.to_dict(), "work": work, "name": name, "rounds": rounds + 1, "steps": steps}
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
        say("; ".join(f"{name}: {statistics.median(each[1:]):,.1f} rows/s" for name, each in speeds.items()))
        return {name: {"speeds": speeds[name][1:]} | _ask(process) for name, process in processes.items()}


def paired_scores(spec: RunSpec, out: Path) -> dict[str, float]:
    """Speed is worth nothing if it costs quality, so both sides also do a whole run. It is cached under `out`."""
    ours = run_request(replace(request_of(spec), runs=out)).result
    file = out / f"stock-{digest([ours['config'], spec.data.task.fingerprint], 8)}.json"
    if not file.exists():
        say(f"Training the stock Trainer on {spec.data.task.name}, seed {spec.config.seed}")
        with tempfile.TemporaryDirectory() as scratch:
            write_json(file, {"score": stock_score(spec, Path(scratch))})
    return {"qresearch": ours["variants"]["dense"]["metrics"][spec.data.metric], "stock": read_json(file)["score"]}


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


# What the stock Trainer can do too. With a random head, both sides start alike.
_PLAIN = BARE | {"model": DEFAULT_MODEL, "batch_size": 32, "max_length": 128, "overlap_loss": 0, "head_start": "random"}
_CHAT = {"objective": "chat", "method": "qlora", "batch_size": 4, "max_length": None}


def _spec(shared: dict[str, Any], task: str, **more: Any) -> RunSpec:
    request = make_request(task, _PLAIN | shared | more | {"out": None})
    objective = request.task.objective
    if objective not in (*LABEL_KINDS, request.config.objective):
        raise InputError(f"{request.task.name} is a task for {objective}. Name one for classification or regression.")
    if request.config.model in TINY:
        raise InputError(
            f"Other libraries need a checkpoint, and {request.config.model} has none. Name a pretrained model."
        )
    return spec_for(request)


def _timed_specs(settings: dict[str, Any], shared: dict[str, Any]) -> list[RunSpec]:
    specs = [_spec(shared, task) for task in settings["tasks"]]
    if settings["tasks"]:
        specs += [_spec(shared, settings["tasks"][-1], model=decoder) for decoder in settings["decoder"]]
    return specs + [_spec(shared, task, model=settings["chat_model"], **_CHAT) for task in settings["chat_tasks"]]


def _prepare_races(spec: RunSpec, folder: Path, settings: dict[str, Any]) -> dict[str, list[str]]:
    "Make in `folder` the files for the races that `spec` can enter, and name their contenders."
    if isinstance(spec.model.objective, Chat):
        return {CHAT_WORK: list(CONTENDERS[CHAT_WORK])}
    if settings["training_only"]:
        return {"training": list(CONTENDERS["training"])}
    skeleton = spec.model.source.skeleton()
    can_trace = not is_causal(skeleton) and not export_obstacle(
        skeleton, True
    )  # Others cannot trace a decoder's cache.
    runtimes = prepare_files(spec, folder, with_int8=can_trace)
    works = [] if settings["prediction_only"] else ["training"]
    works += DENSE_WORK
    if runtimes:
        works += INT8_WORK
    absent = {*RUNTIMES, NATIVE} - set(runtimes)
    return {work: [name for name in CONTENDERS[work] if name not in absent] for work in works}


def _races(spec: RunSpec, settings: dict[str, Any]) -> list[dict[str, Any]]:
    races = []
    with tempfile.TemporaryDirectory() as folder:
        for work, names in _prepare_races(spec, Path(folder), settings).items():
            say(f"Timing {work} of {spec.config.model} on {spec.data.task.name}")
            precision = "fp32" if "prediction" in work else spec.model.hardware.precision(spec.train.precision)
            races.append(
                {
                    "work": work,
                    "task": spec.data.task.name,
                    "model": Path(spec.model.source.location).name,
                    "precision": precision,
                    "ceiling": matmul_ceiling(spec.model.hardware, precision),
                    "contenders": race(spec, work, names, settings["rounds"], settings["steps"], folder),
                }
            )
    return races


def _scores(seeds: list[RunSpec], out: Path) -> dict[str, Any]:
    first = seeds[0]
    return {
        "task": first.data.task.name,
        "model": Path(first.model.source.location).name,
        "metric": first.data.metric,
        "epochs": first.train.epochs,
        "seeds": [paired_scores(spec, out) for spec in seeds],
    }


@restoring_process()
def benchmark(**parameters: Any) -> Report:
    """Time training and prediction beside stock transformers, and compare their scores. `nbs/benchmark.ipynb` lists the
    parameters."""
    settings, shared = split_settings(parameters, _SETTINGS, ["model", "data", "epochs", "precision", "device", "out"])
    shared, out = analysis_folder(shared, "benchmark")
    with quiet():
        timed = _timed_specs(settings, shared)
        scored = [
            [_spec(shared, task, seed=seed, model=settings["score_model"]) for seed in settings["seeds"]]
            for task in settings["score_tasks"]
        ]
        races = [entry for spec in timed for entry in _races(spec, settings)]
        races.sort(key=lambda entry: list(CONTENDERS).index(entry["work"]))
        graphs = race_graphs(settings["graphs"], usable_threads(), settings["rounds"], 40 * settings["steps"])
        scores = [_scores(seeds, out) for seeds in scored]
    content = {"settings": settings, "races": races, "graphs": graphs, "scores": scores}
    call = repeating_call(benchmark, parameters)
    result = write_analysis(out / "benchmark.json", call, shared.get("device"), **content)
    return benchmark_report(result, out / "benchmark.html")
