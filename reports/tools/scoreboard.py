"""`shrink` on several tasks, for size and for speed, beside other small classifiers on the same rows.

Once the searches have chosen, all their models are scored on the test set, to compare them with the other libraries
and to resample the choice. Nothing is chosen on those scores. The numbers go to `scoreboard.json`, which is all that
`scoreboard_page` needs. Each task's are cached under `out`, so an interrupted scoreboard resumes.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from datasets import concatenate_datasets

from qresearch.config.errors import InputError, listing
from qresearch.config.files import Result, digest, read_json, write_json
from qresearch.config.messages import quiet, say
from qresearch.config.values import NOT_NEGATIVE, POSITIVE, TEXT, choice, optional, several
from qresearch.data.task import labels_of, texts_of
from qresearch.models.hardware import restoring_process
from qresearch.objectives.metrics import classification_scores, interval, resampled
from qresearch.report.alternatives import model_name
from qresearch.report.page import Report
from qresearch.runs.record import open_run
from qresearch.runs.spec import RunSpec
from qresearch.runs.store import file_stem
from qresearch.studies.settings import OwnParameters, analysis_folder, split_settings, write_analysis
from qresearch.studies.shrink import Shrunk, baseline_spec, shrink
from qresearch.studies.shrink.agreement import logits_of
from qresearch.studies.shrink.budget import Budget
from qresearch.studies.workers import Failure, attempt
from reports.tools.common import repeating_call
from reports.tools.resampling import PREFERENCES, Pool, holding_rates
from reports.tools.rivals import RIVALS, Entry, Predict
from reports.tools.scoreboard_page import scoreboard_report

FEW_ROWS = 300  # The choice is resampled on so many rows, and on as many as the search had.
ROUNDS = 200


def _score(predictions: np.ndarray, spec: RunSpec) -> Result:
    "On the test set."
    truths, classes, metric = labels_of(spec.data.splits.test), len(spec.data.task.labels), spec.data.metric
    draws = resampled(lambda sample: classification_scores(predictions[sample], truths[sample], classes), len(truths))
    return {"value": classification_scores(predictions, truths, classes)[metric], "interval": interval(draws[metric])}


def _throughput(predict: Predict, spec: RunSpec) -> float:
    "On the validation set, as for our models: the better of two passes, if one is quick."
    rows, seconds = texts_of(spec.data.splits.validation), list[float]()
    while len(seconds) < 2 and sum(seconds) < 2:
        began = time.perf_counter()
        predict(rows)
        seconds.append(time.perf_counter() - began)
    return len(rows) / min(seconds)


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
    return {
        "seconds": training_seconds,
        "ship_bytes": size,
        "score": _score(np.asarray(predict(texts_of(spec.data.splits.test))), spec),
        "examples_per_second": _throughput(predict, spec),
    }


def pool_of(studies: list[Shrunk], spec: RunSpec) -> Pool:
    "The test rows and then the validation rows, with every model that one of the `studies` made."
    rows = concatenate_datasets([spec.data.splits.test, spec.data.splits.validation])
    folder = studies[0].path
    models = list({(model.run, model.variant): model for study in studies for model in study.record.models}.values())
    logits = [logits_of(folder / model.run / model.variant, spec, rows) for model in models]
    return Pool(labels_of(rows), logits_of(Path(studies[0].baseline), spec, rows), models, logits)


def after_the_choice(pool: Pool, budget: Budget, test_rows: int, rounds: int = ROUNDS) -> Result:
    "Each model's score on the test set, and how often the budget holds."
    labels, classes = pool.labels[:test_rows], pool.baseline.shape[1]
    models = []
    for model, logits in zip(pool.models, pool.logits, strict=True):
        score = classification_scores(logits[:test_rows].argmax(1), labels, classes)[budget.metric.name]
        models.append({"name": model_name(model), "ship_bytes": model.size, "score": {"value": score}})
    validation_rows = len(pool.labels) - test_rows
    counts = [min(count, len(pool.labels) // 2) for count in (FEW_ROWS, validation_rows)]
    return {"models": models, "holding": [holding_rates(budget, pool, count, rounds) for count in counts]}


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
    call = shared | {"max_drop": settings["max_drop"], "out": folder}
    if settings["minutes"]:
        call["minutes"] = settings["minutes"]
    # The second search reuses the runs of the first, and adds any that only its preference makes worth trying.
    studies = {prefer: shrink(spec.config.task, **call, prefer=prefer) for prefer in PREFERENCES}
    results = {prefer: study.result for prefer, study in studies.items()}
    first = studies["size"].record

    validation_rows = open_run(folder / first.baseline.run).record.config["validation_rows"]
    with quiet():
        spec = baseline_spec(spec.config.task, shared | {"validation_rows": validation_rows})
    budget = Budget(first.main_metric, settings["max_drop"])
    ours = _kept(
        folder / f"scoreboard-{digest(results, 8)}.json",
        lambda: after_the_choice(pool_of(list(studies.values()), spec), budget, len(spec.data.splits.test)),
    )
    if "failed" in ours:
        raise InputError(f"{spec.data.task.name} could not be scored ({ours['failed']}).")

    seconds = settings["tuning_seconds"] or first.seconds - (first.baseline_seconds or 0)
    key = digest([first.baseline.run, settings["tuning_seconds"]], 8)
    rivals = {
        name: _kept(folder / f"{name}-{key}.json", partial(_rival, name, spec, seconds))
        for name in settings["rivals"]
        if f"{spec.data.task.name}:{name}" not in settings["without"]
    }
    return {"name": spec.data.task.name, "studies": results, **ours, "rivals": rivals}


_SETTINGS: OwnParameters = {
    "tasks": ("emotion,snips,banking77,sst2,news,mrpc", several(TEXT, 1)),
    "rivals": (tuple(RIVALS), several(choice(*RIVALS))),
    "without": ((), several(TEXT)),
    "max_drop": (1, NOT_NEGATIVE),
    "minutes": (None, optional(POSITIVE)),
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
