"""`shrink` beside other small classifiers, on the same rows in one run.

Once a search has chosen, all its models are scored on the test set, to draw its Pareto front there. Nothing is chosen
on those scores. Each task's numbers are cached under `out`, so an interrupted scoreboard resumes.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from qresearch.backends.predictor import load
from qresearch.config.errors import InputError, listing
from qresearch.config.files import Result, digest, read_json, write_json
from qresearch.config.messages import quiet, say
from qresearch.config.values import NOT_NEGATIVE, POSITIVE, TEXT, choice, optional, several
from qresearch.data.task import labels_of, texts_of
from qresearch.models.hardware import restoring_process
from qresearch.objectives.metrics import classification_scores, interval, resampled
from qresearch.report.page import Report
from qresearch.results.studies import TrialModel
from qresearch.runs.resolve import request_of
from qresearch.runs.runner import run_request
from qresearch.runs.spec import RunSpec
from qresearch.runs.store import file_stem
from qresearch.studies.settings import OwnParameters, analysis_folder, split_settings, write_analysis
from qresearch.studies.shrink import Shrunk, baseline_spec, shrink
from qresearch.studies.shrink.budget import Budget
from qresearch.studies.store import study_folder
from qresearch.studies.workers import Failure, attempt
from qresearch.training.events import working_seconds
from reports.tools.common import repeating_call
from reports.tools.resampling import holding_rates
from reports.tools.rivals import RIVALS, Entry, Predict
from reports.tools.scoreboard_page import scoreboard_report


def _measured(predict: Predict, spec: RunSpec) -> tuple[np.ndarray, Result]:
    "Its predictions for the test set, and its score and throughput there: the better of two passes, if one is quick."
    rows, truths = texts_of(spec.data.splits.test), labels_of(spec.data.splits.test)
    seconds: list[float] = []
    while len(seconds) < 2 and sum(seconds) < 2:
        began = time.perf_counter()
        predictions = np.asarray(predict(rows))
        seconds.append(time.perf_counter() - began)
    classes, metric = len(spec.data.task.labels), spec.data.metric
    draws = resampled(lambda sample: classification_scores(predictions[sample], truths[sample], classes), len(truths))
    score = {"value": classification_scores(predictions, truths, classes)[metric], "interval": interval(draws[metric])}
    return predictions, {"score": score, "examples_per_second": len(rows) / min(seconds)}


def _ours(folder: Path, labels: list[str]) -> Predict:
    predictor = load(folder, device="cpu")
    ids = {name: index for index, name in enumerate(labels)}
    return lambda rows: [ids[name] for name in predictor.predict([row if len(row) == 2 else row[0] for row in rows])]


def _rival(name: str, spec: RunSpec, seconds: float) -> Result:
    say(f"Training {name} on {spec.data.task.name}")
    with tempfile.TemporaryDirectory() as scratch:
        assert spec.data.splits.train and spec.data.splits.validation
        entry = Entry(
            spec.data.splits.train,
            spec.data.splits.validation,
            spec.model.source.location,
            seconds,
            spec.model.hardware.threads,
            Path(scratch),
            spec.model.hardware.device,
        )
        began = time.monotonic()
        predict = RIVALS[name](entry)
        training_seconds = time.monotonic() - began
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file() and file.suffix != ".md")
    return {"seconds": training_seconds, "ship_bytes": size} | _measured(predict, spec)[1]


def _scored_search(study: Shrunk, spec: RunSpec) -> Result:
    result, splits = study.result, spec.data.splits
    models = [model for model in result["models"] if model["variant"] in ("int8", "int4")]
    predictions, front = [], []
    for model in (result["baseline"], *models):
        predict = _ours(study.path / model["run"] / model["variant"], spec.data.task.labels)
        on_test, measured = _measured(predict, spec)
        predictions.append(np.concatenate([on_test, predict(texts_of(splits.validation))]))
        front.append({key: model.get(key) for key in ("candidate", "variant", "ship_bytes")} | measured)
    truths = np.concatenate([labels_of(splits.test), labels_of(splits.validation)])
    drawn = min(300, len(truths) // 2)
    budget = Budget(**result["budget"] | {"metric": study.record.main_metric})
    rates = holding_rates(
        budget, [TrialModel(**model) for model in models], np.array(predictions[1:]), predictions[0], truths, drawn
    )
    kept = {key: result[key] for key in ("winner", "seconds", "baseline_seconds", "data")}
    return kept | {"metric": spec.data.metric, "baseline": front[0], "models": front[1:], "holding": rates}


def _kept(file: Path, make: Callable[[], Any]) -> Result:
    if not file.is_file():
        outcome = attempt(make)
        if isinstance(outcome, Failure):
            say(f"{file.stem} failed: {outcome.why}", warning=True)
            return {"failed": outcome.why}
        write_json(file, outcome)
    return read_json(file)


def _on_task(spec: RunSpec, shared: Result, settings: Result, out: Path) -> Result:
    folder = out / file_stem(spec.data.task.name)
    minutes = None
    if settings["search_minutes"]:
        with study_folder(folder, "shrink"):
            baseline = run_request(replace(request_of(spec), runs=folder, choice=spec.model.choice))
        minutes = round(working_seconds(baseline.path / "events.jsonl") / 60 + settings["search_minutes"], 1)
    study = shrink(spec.config.task, **shared, max_drop=settings["max_drop"], minutes=minutes, out=folder)
    ours = _kept(folder / f"scoreboard-{digest(study.result, 8)}.json", partial(_scored_search, study, spec))
    if "failed" in ours:
        raise InputError(f"{spec.data.task.name} could not be scored ({ours['failed']}).")
    seconds = settings["tuning_seconds"] or ours["seconds"] - ours["baseline_seconds"]
    key = digest([study.result["baseline"]["run"], settings["tuning_seconds"]], 8)
    rivals = {
        name: _kept(folder / f"{name}-{key}.json", partial(_rival, name, spec, seconds))
        for name in settings["rivals"]
        if f"{spec.data.task.name}:{name}" not in settings["without"]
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
    if absent:
        raise InputError(f'{listing(absent)} must be installed. Run `pip install ".[peers]"`, or name other rivals.')
    with quiet():
        specs = [baseline_spec(task, shared) for task in settings["tasks"]]
    for spec in specs:
        if spec.data.task.objective != "classification":
            raise InputError(f"{spec.data.task.name} is not a classification task.")
    tasks = [_on_task(spec, shared, settings, out) for spec in specs]
    call = repeating_call(scoreboard, parameters)
    result = write_analysis(out / "scoreboard.json", call, shared.get("device"), settings=settings, tasks=tasks)
    return scoreboard_report(result, out / "scoreboard.html")
