"""The scoreboard: `shrink` beside its rivals, on the same rows in one run."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from qresearch.backends.predictor import load
from qresearch.config.errors import listing, refuse
from qresearch.config.files import Result, digest, read_json, write_json
from qresearch.config.messages import quiet, say
from qresearch.config.values import NOT_NEGATIVE, POSITIVE, TEXT, choice, optional, several
from qresearch.data.task import labels_of, texts_of
from qresearch.models.hardware import restoring_process
from qresearch.objectives.metrics import classification_scores, interval, resampled
from qresearch.report.page import Report
from qresearch.runs.experiment import run_task
from qresearch.runs.folder import file_stem
from qresearch.runs.plan import Plan
from qresearch.studies.settings import OwnParameters, analysis_folder, split_settings, write_analysis
from qresearch.studies.shrink import Shrunk, baseline_plan, shrink
from qresearch.studies.shrink.budget import Budget
from qresearch.studies.store import study_folder
from qresearch.studies.workers import Failure, attempt
from qresearch.training.events import working_seconds
from reports.tools.common import repeating_call
from reports.tools.resampling import holding_rates
from reports.tools.rivals import RIVALS, Entry, Predict
from reports.tools.scoreboard_page import scoreboard_report


# Once a search has chosen, all its models are scored on the reported rows, to draw its front there. Nothing is chosen
# on those scores. Each task's numbers are kept under `out`, so an interrupted scoreboard goes on.
# `tests/test_shrink.py` runs it on a toy.
def _measured(predict: Predict, plan: Plan) -> tuple[np.ndarray, Result]:
    "Its classes for the reported rows, and its score and speed there: the better of two passes, if one is quick."
    rows, truths, seconds = texts_of(plan.splits.test), labels_of(plan.splits.test), list[float]()
    while len(seconds) < 2 and sum(seconds) < 2:
        began, said = time.perf_counter(), np.asarray(predict(rows))
        seconds.append(time.perf_counter() - began)
    draws = resampled(lambda at: classification_scores(said[at], truths[at], len(plan.task.labels)), len(truths))
    score = {"value": classification_scores(said, truths, len(plan.task.labels))[plan.metric]}
    return said, {
        "score": score | {"interval": interval(draws[plan.metric])},
        "examples_per_second": len(rows) / min(seconds),
    }


def _ours(folder: Path, labels: list[str]) -> Predict:
    predictor, ids = load(folder, device="cpu"), {name: index for index, name in enumerate(labels)}
    return lambda rows: [ids[name] for name in predictor.predict([row if len(row) == 2 else row[0] for row in rows])]


def _rival(name: str, plan: Plan, seconds: float) -> Result:
    say(f"Training {name} on {plan.task.name}")
    with tempfile.TemporaryDirectory() as scratch:
        assert plan.splits.train and plan.splits.validation
        entry = Entry(
            plan.splits.train,
            plan.splits.validation,
            plan.source.location,
            seconds,
            plan.hardware.threads,
            Path(scratch),
            plan.hardware.device,
        )
        began, predict = time.monotonic(), RIVALS[name](entry)
        found = {"seconds": time.monotonic() - began}
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file() and file.suffix != ".md")
    return found | {"ship_bytes": size} | _measured(predict, plan)[1]


def _scored_search(found: Shrunk, plan: Plan) -> Result:
    result, validation, said, front = found.result, plan.splits.validation, [], []
    models = [model for model in result["models"] if model["variant"] in ("int8", "int4")]
    for model in (result["baseline"], *models):
        classes, measured = _measured(
            predict := _ours(found.path / model["run"] / model["variant"], plan.task.labels), plan
        )
        said.append(np.concatenate([classes, predict(texts_of(validation))]))
        front.append({key: model.get(key) for key in ("candidate", "variant", "ship_bytes")} | measured)
    truths = np.concatenate([labels_of(plan.splits.test), labels_of(validation)])
    rates = holding_rates(
        Budget(**result["budget"]), models, np.array(said[1:]), said[0], truths, min(300, len(truths) // 2)
    )
    kept = {key: result[key] for key in ("winner", "seconds", "baseline_seconds", "data")}
    return kept | {"metric": plan.metric, "baseline": front[0], "models": front[1:], "holding": rates}


def _kept(file: Path, make: Callable[[], Any]) -> Result:
    if not file.is_file():
        if isinstance(found := attempt(make), Failure):
            say(f"{file.stem} failed: {found.why}", warning=True)
            return {"failed": found.why}
        write_json(file, found)
    return read_json(file)


def _on_task(plan: Plan, shared: Result, settings: Result, out: Path) -> Result:
    folder, minutes = out / file_stem(plan.task.name), None
    if settings["search_minutes"]:
        with study_folder(folder, "shrink"):
            baseline = run_task(plan.config, plan.task, folder, choice=plan.choice)
        minutes = round(working_seconds(baseline.path / "events.jsonl") / 60 + settings["search_minutes"], 1)
    found = shrink(plan.config.task, **shared, max_drop=settings["max_drop"], minutes=minutes, out=folder)
    ours = _kept(folder / f"scoreboard-{digest(found.result, 8)}.json", partial(_scored_search, found, plan))
    refuse({f"{plan.task.name} could not be scored ({ours.get('failed')}).": "failed" in ours})
    seconds = settings["tuning_seconds"] or ours["seconds"] - ours["baseline_seconds"]
    key = digest([found.result["baseline"]["run"], settings["tuning_seconds"]], 8)
    rivals = {
        name: _kept(folder / f"{name}-{key}.json", partial(_rival, name, plan, seconds))
        for name in settings["rivals"]
        if f"{plan.task.name}:{name}" not in settings["without"]
    }
    return ours | {"minutes": minutes, "rivals": rivals}


_SETTINGS: OwnParameters = {
    "tasks": ("emotion,snips,banking77,sst2,news,mrpc", several(TEXT, 1)),
    "rivals": (tuple(RIVALS), several(choice(*RIVALS))),
    "without": ((), several(TEXT)),
    "max_drop": (1, NOT_NEGATIVE),
    "search_minutes": (None, optional(POSITIVE)),
    "tuning_seconds": (None, optional(POSITIVE)),
}


@restoring_process()
def scoreboard(**parameters: Any) -> Report:
    "`nbs/scoreboard.ipynb` lists the parameters."
    settings, shared = split_settings(
        parameters, _SETTINGS, ["model", "data", "max_steps", "precision", "device", "out"]
    )
    shared, out = analysis_folder(shared, "scoreboard")
    absent = [name for name in settings["rivals"] if name != "tfidf" and not find_spec(name)]
    refuse({f'{listing(absent)} must be installed. Run `pip install ".[peers]"`, or name other rivals.': absent})
    with quiet():
        plans = [baseline_plan(task, shared) for task in settings["tasks"]]
    refuse(
        {f"{plan.task.name} is no task of classification.": plan.task.objective != "classification" for plan in plans}
    )
    tasks = [_on_task(plan, shared, settings, out) for plan in plans]
    call = repeating_call(scoreboard, parameters)
    result = write_analysis(out / "scoreboard.json", call, shared.get("device"), settings=settings, tasks=tasks)
    return scoreboard_report(result, out / "scoreboard.html")
