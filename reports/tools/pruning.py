"""The pruning methods side by side: every method at every sparsity, from one dense baseline for each task.

The methods that train all start from the dense baseline, have it as their teacher, and at one sparsity get the same
steps. The one-shot methods prune that same model. So every difference is paired, and the baseline is trained only once
for each seed. The sparse recipe sets its own steps and learning rate, as it does for a run that gives only `sparsity`.
"""

import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from qresearch.backends.predictor import load
from qresearch.config.errors import InputError
from qresearch.config.messages import quiet, say
from qresearch.config.parameters import BARE
from qresearch.config.settings import make_config
from qresearch.config.values import NOT_NEGATIVE, POSITIVE, TEXT, WORD, choice, number, several, whole_number
from qresearch.data.splits import assign_splits, sample_rows
from qresearch.data.task import inputs_of
from qresearch.models.hardware import restoring_process
from qresearch.objectives.base import Supervised
from qresearch.objectives.table import OBJECTIVES
from qresearch.report.page import Report
from qresearch.results.scores import Metric
from qresearch.runs.record import Run
from qresearch.runs.request import make_request
from qresearch.runs.runner import spec_for
from qresearch.sparsity.structured import target_shape
from qresearch.sparsity.table import PRUNINGS
from qresearch.studies.noise import Range, difference_range, margin_of, over_seeds_and_rows, score_range
from qresearch.studies.overwriting import clear_runs
from qresearch.studies.settings import (
    OVERWRITE,
    OwnParameters,
    analysis_folder,
    split_settings,
    write_analysis,
)
from reports.tools.common import one_each, repeating_call, run_under
from reports.tools.pruning_page import pruning_report

_SHARE = number("above 0 and below 1", lambda value: 0 < value < 1)
_SETTINGS: OwnParameters = {
    "tasks": ("emotion,mrpc", several(TEXT, 1)),
    "methods": ((*(name for name in PRUNINGS if name not in PRUNINGS.code), "structured"), several(WORD, 1)),
    "sparsities": ("0.5,0.7,0.8,0.9", several(_SHARE, 1)),
    "structured_sparsities": ("0.6,0.8,0.9", several(_SHARE, 1)),
    "epochs": (1, several(POSITIVE, 1)),
    "structured_epochs": (1, several(POSITIVE, 1)),
    "lr": (5e-4, several(POSITIVE, 1)),
    "distill_hidden": (1, NOT_NEGATIVE),
    "calibration_rows": (256, whole_number(1)),
    "seeds": ((), several(whole_number(0))),
}
# The parameters that go on to every run.
_SHARED = ("model", "data", "limit", "seed", "precision", "device", "head_start", "lazy_embeddings", "out")


def _cells(settings: dict[str, Any]) -> dict[tuple[str, float], float]:
    "The epochs for each method and sparsity."
    zeros = one_each(settings, "epochs", "sparsities")
    structured = one_each(settings, "structured_epochs", "structured_sparsities")
    return {
        (method, sparsity): epochs
        for method in settings["methods"]
        for sparsity, epochs in (structured if method == "structured" else zeros).items()
    }


def _pruning(method: str, dense: str, epochs: float, lr: float, settings: dict[str, Any]) -> dict[str, Any]:
    if method in PRUNINGS and PRUNINGS[method].taught:
        return {"pruning": method, "baseline": dense}
    how = {"pattern": method} if method == "structured" else {"pruning": method}
    common = how | {"model": dense, "calibration_rows": settings["calibration_rows"]}
    if method in PRUNINGS and PRUNINGS[method].schedule is None:
        return common | {"method": "none"}
    training = {"epochs": epochs, "lr": lr, "distill_hidden": settings["distill_hidden"]}
    return common | training | {"teacher": [dense], "baseline": dense}


def interleaved_speeds(runs: list[Run], inputs: list, rounds: int = 5) -> list[list[float]]:
    """For each run's main variant, its throughput in each round. A run's own figure was measured whenever it finished,
    so here the models are timed again, taking turns."""
    predictors = [load(run) for run in runs]
    speeds: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds + 1):
        for predictor, each in zip(predictors, speeds, strict=True):
            began = time.perf_counter()
            predictor.predict(inputs)
            each.append(len(inputs) / (time.perf_counter() - began))
    return [each[1:] for each in speeds]


def _check(name: str, settings: dict[str, Any], shared: dict[str, Any]) -> None:
    "A mistake in the last task or the last cell must not wait for the first."
    request = make_request(name, BARE | shared)
    objective = request.task.objective
    if not issubclass(OBJECTIVES[objective], Supervised):
        raise InputError(f"{name} is a task for {objective}. This study takes classification and regression.")
    skeleton = spec_for(request).model.source.skeleton()
    for method, sparsity in _cells(settings):
        if method == "structured":
            target_shape(skeleton, sparsity, request.config.structures)


def _compact_share(folder: Path) -> float | None:
    "The bytes that the pruned matrices take in `folder`, as a share of their dense bytes."
    stored = dense = 0
    for file in folder.glob("compact-*.safetensors"):
        with safe_open(file, "pt") as opened:
            for name, shape in json.loads(opened.metadata()["shapes"]).items():
                values = opened.get_tensor(f"{name}:values")
                stored += values.nbytes + opened.get_tensor(f"{name}:mask").nbytes
                dense += math.prod(shape) * values.element_size()
    return stored / dense if dense else None


def _cell(method: str, sparsity: float, run: Run, speeds: list[float] | None) -> dict[str, Any]:
    sparse = run.result["variants"]["sparse"]
    return {
        "method": method,
        "sparsity": sparsity,
        "run": run.path.name,
        "structure": run.result["structure"],
        "metrics": sparse["metrics"],
        "interval": sparse["interval"],
        "difference": sparse["difference"],
        "bytes": sparse["bytes"],
        "speeds": speeds,
        "steps": run.result["training"]["steps"],
        "matrix_share": _compact_share(run.path / "sparse"),
    }


def _on_task(name: str, lr: float, settings: dict[str, Any], shared: dict[str, Any], out: Path) -> dict[str, Any]:
    plain = BARE | shared
    dense = run_under(out, name, plain)
    runs = {}
    for (method, sparsity), epochs in _cells(settings).items():
        say(f"{name}: {method} at {sparsity:.0%}")
        given = plain | _pruning(method, str(dense.path), epochs, lr, settings) | {"sparsity": sparsity}
        runs[method, sparsity] = run_under(out, name, given)

    sparsest = max((cell for cell in runs if cell[0] != "structured"), key=lambda cell: cell[1], default=None)
    timed = [cell for cell in runs if cell[0] == "structured" or cell == sparsest]
    request = make_request(name, plain)
    test = assign_splits(request.task, request.config.limit, request.config.seed).test
    inputs = inputs_of(sample_rows(test, 256, seed=0))
    dense_speeds, *others = interleaved_speeds([dense, *(runs[cell] for cell in timed)], inputs)
    speeds = dict(zip(timed, others, strict=True))
    cells = [_cell(*cell, run, speeds.get(cell)) for cell, run in runs.items()]
    return {"dense": dense.result, "dense_speeds": dense_speeds, "lr": lr, "cells": cells}


def _mean(estimates: list[dict[str, Any]], possible: Range) -> dict[str, Any]:
    "Of the seeds' `estimates`, each a `value` with the `interval` of the rows."
    row_margin = np.mean([margin_of(**estimate) for estimate in estimates], axis=0)
    return over_seeds_and_rows([estimate["value"] for estimate in estimates], row_margin, possible).to_dict()


def _score(model: dict[str, Any], metric: str) -> dict[str, Any]:
    return {"value": model["metrics"][metric], "interval": model["interval"]}


def _over_seeds(seeds: list[dict[str, Any]]) -> dict[str, Any]:
    "The first seed's findings. Of several, each score is their mean."
    first = seeds[0]
    metric = seeds[0]["dense"]["metric"]
    dense = [_score(seed["dense"]["variants"]["dense"], metric) for seed in seeds]
    if len(seeds) == 1:
        return first | {"score": dense[0]}
    cells = []
    possible = score_range(Metric(metric), [score["value"] for score in dense])
    for same in zip(*(seed["cells"] for seed in seeds), strict=True):
        score = _mean([_score(cell, metric) for cell in same], possible)
        means = {"metrics": {metric: score["value"]}, "interval": score["interval"]}
        means["difference"] = _mean([cell["difference"] for cell in same], difference_range(possible))
        cells.append(same[0] | means | {"runs": [cell["run"] for cell in same]})
    return first | {"score": _mean(dense, possible), "cells": cells}


@restoring_process()
def compare_pruning(**parameters: Any) -> Report:
    "Compare the pruning methods. `nbs/sparsity.ipynb` lists the parameters. Finished runs under `out` are reused."
    settings, shared = split_settings(parameters, _SETTINGS | OVERWRITE, _SHARED)
    shared, out = analysis_folder(shared, "sparsity")
    if settings["seeds"] and "seed" in shared:
        raise InputError("seed and seeds are both given. Leave one of them out.")
    rates = one_each(settings, "lr", "tasks")
    seeds = [{"seed": seed} for seed in settings["seeds"]] or [{}]
    several(choice(*PRUNINGS, "structured")).checked("methods", settings["methods"])
    with quiet():
        for name in rates:
            _check(name, settings, shared)
    if settings.pop("overwrite"):
        clear_runs(out, [make_config(**shared)])
    tasks = [
        _over_seeds([_on_task(name, lr, settings, shared | seed, out) for seed in seeds]) for name, lr in rates.items()
    ]
    result = write_analysis(
        out / "sparsity.json",
        repeating_call(compare_pruning, parameters),
        shared.get("device"),
        settings=settings,
        tasks=tasks,
    )
    return pruning_report(result, out / "sparsity.html")
