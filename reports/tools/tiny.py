"""The tiny models side by side.

Each architecture is trained from scratch, and one of them in every way of training, beside its teacher and TF-IDF. A
pretrained model brings its corpus's tokenizer along with its weights; a run with that tokenizer and random weights
tells the two apart. `nbs/tiny.ipynb` explains the settings. Epochs of 0 stand for the run's default.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from qresearch.config.errors import InputError, listing
from qresearch.config.messages import quiet, say
from qresearch.config.parameters import BARE, DEFAULT_MODEL, Config
from qresearch.config.values import NOT_NEGATIVE, TEXT, choice, several, whole_number
from qresearch.data.splits import Splits, assign_splits
from qresearch.data.task import joined_texts, labels_of
from qresearch.models.hardware import restoring_process
from qresearch.models.tiny import TINY
from qresearch.objectives.classification import Classification
from qresearch.objectives.metrics import mean_with_interval
from qresearch.report.page import Report
from qresearch.runs.record import Run, right_rows
from qresearch.runs.request import make_request
from qresearch.runs.runner import spec_for
from qresearch.studies.overwriting import clear_runs
from qresearch.studies.settings import (
    OVERWRITE,
    OwnParameters,
    analysis_folder,
    split_settings,
    write_analysis,
)
from qresearch.training.students import STUDENTS
from reports.tools.common import one_each, repeating_call, run_under
from reports.tools.tiny_page import tiny_report


def bag_of_words(splits: Splits) -> tuple[np.ndarray, dict[str, Any]]:
    """TF-IDF with logistic regression, which a tiny model has to beat to be worth training. Returns which test rows it
    gets right, and its sizes and time. Its features are the words and pairs of words that occur in two training rows or
    more. Its bytes are those of its numbers as fp32 safetensors; the list of features is its tokenizer."""
    assert splits.train is not None and splits.validation is not None
    began = time.perf_counter()
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True, token_pattern=r"\w+")
    train = words.fit_transform(joined_texts(splits.train))
    validation = words.transform(joined_texts(splits.validation))
    tried = [
        LogisticRegression(C=inverse, max_iter=1000).fit(train, labels_of(splits.train)) for inverse in (1, 10, 100)
    ]
    best = max(tried, key=lambda model: model.score(validation, labels_of(splits.validation)))
    numbers = {"weights": best.coef_, "bias": best.intercept_, "idf": words.idf_}
    facts = {
        "bytes": len(save({name: np.ascontiguousarray(values, np.float32) for name, values in numbers.items()})),
        "tokenizer": len("\n".join(words.get_feature_names_out()).encode()),
        "seconds": time.perf_counter() - began,
    }
    return best.predict(words.transform(joined_texts(splits.test))) == labels_of(splits.test), facts


_STATIC = tuple(name for name in STUDENTS if name.startswith("static"))
_SETTINGS: OwnParameters = {
    "tasks": ("emotion,snips,nlu,limit", several(TEXT, 1)),
    "models": (tuple(TINY), several(choice(*TINY), 1)),
    "epochs": (0, several(NOT_NEGATIVE, 1)),
    "teacher": (DEFAULT_MODEL, TEXT),
    "teacher_epochs": (0, several(NOT_NEGATIVE, 1)),
    "student": ("embbert", choice(*TINY)),
    "student_tasks": ((), several(TEXT)),
    "pretrained_tasks": ((), several(TEXT)),
    "static": (_STATIC, several(choice(*_STATIC))),
    "augment": (2, several(whole_number(0), 1)),
    "corpus": ("wikitext2", TEXT),
    "corpus_epochs": (0, NOT_NEGATIVE),
}


def _gain(run: Run, beside: Run) -> dict[str, Any]:
    return mean_with_interval(right_rows(run, "int8") - right_rows(beside, "int8"))


def _row(name: str, run: Run, beside: Run | None = None) -> dict[str, Any]:
    "`beside` is the run to take a paired difference from."
    variants = {}
    for variant, measured in run.result["variants"].items():
        accuracy = {"value": measured["metrics"]["accuracy"], "interval": measured["intervals"]["accuracy"]}
        sizes = {key: measured.get(key) for key in ("bytes", "ship_bytes", "memory")}
        variants[variant] = sizes | {"accuracy": accuracy}
    return {
        "name": name,
        "run": run.path.name,
        "variants": variants,
        "gain": _gain(run, beside) if beside else None,
        "epochs": run.result["config"]["epochs"],
        "seconds": run.result["training"]["seconds"],
    }


@dataclass(frozen=True)
class _Study:
    settings: dict[str, Any]
    shared: dict[str, Any]
    out: Path
    augment: dict[str, float]

    def given(self, epochs: float = 0, **parameters: Any) -> dict[str, Any]:
        return BARE | {"quantize": "int8"} | self.shared | parameters | {"epochs": epochs or None}

    def run(self, task: str, **parameters: Any) -> Run:
        return run_under(self.out, task, self.given(**parameters))

    @property
    def pretraining(self) -> dict[str, Any]:
        how = {"objective": "mlm", "next_sentence": True, "quantize": ()}
        return how | {"model": self.settings["student"], "epochs": self.settings["corpus_epochs"]}

    def check(self) -> None:
        "A mistake in the last task must not wait for the first."
        settings = self.settings
        for some, whole in [("student_tasks", "tasks"), ("pretrained_tasks", "student_tasks")]:
            others = sorted(set(settings[some]) - set(settings[whole]))
            if others:
                raise InputError(f"{some} has {listing(others)}, which {whole} lacks. Add it there.")
        if settings["student"] not in settings["models"]:
            raise InputError(f"The student is {settings['student']}, which models lacks. Add it, or name another.")
        spec_for(make_request(settings["corpus"], self.given(**self.pretraining)))
        for name in settings["tasks"]:
            spec = spec_for(make_request(name, self.given(model=settings["teacher"])))
            if not isinstance(spec.model.objective, Classification):
                raise InputError(f"{name} is a task for {spec.data.task.objective}. This study takes classification.")

    def taught(self, task: str, model: str, teacher: Run, epochs: float = 0) -> Run:
        return self.run(task, model=model, epochs=epochs, teacher=teacher.path, augment=self.augment[task])

    def ways(self, task: str, scratch: Run, teacher: Run, pretrained: Run) -> dict[str, Any]:
        student, epochs = self.settings["student"], scratch.result["config"]["epochs"]
        taught = self.taught(task, student, teacher, epochs)
        rows = [_row("from scratch", scratch), _row("distilled", taught, scratch)]
        ways = {"rows": rows, "augment": taught.result["config"]["augment"], "from_weights": None}
        if task not in self.settings["pretrained_tasks"]:
            return ways
        same = {"model": pretrained.path, "epochs": epochs}
        tuned, control = self.run(task, **same), self.run(task, **same, from_scratch=True)
        rows += [_row("pretrained", tuned, scratch), _row("the corpus's tokenizer alone", control, scratch)]
        return ways | {"from_weights": _gain(tuned, control)}

    def on_task(self, task: str, epochs: dict[str, float], teacher_epochs: float, pretrained: Run) -> dict[str, Any]:
        teacher = self.run(task, model=self.settings["teacher"], epochs=teacher_epochs)
        runs = {name: self.run(task, model=name, epochs=count) for name, count in epochs.items()}
        say(f"{task}: TF-IDF with logistic regression")
        request = make_request(task, self.shared)
        right, facts = bag_of_words(assign_splits(request.task, request.config.limit, request.config.seed))
        is_student = task in self.settings["student_tasks"]
        return {
            "data": teacher.result["data"],
            "notes": teacher.result["notes"],
            "family": [_row(name, run) for name, run in runs.items()],
            "static": [_row(name, self.taught(task, name, teacher)) for name in self.settings["static"]],
            "teacher": _row(teacher.result["model"]["name"].split("/")[-1], teacher),
            "bag_of_words": facts | {"accuracy": mean_with_interval(right)},
            "ways": self.ways(task, runs[self.settings["student"]], teacher, pretrained) if is_student else None,
        }


@restoring_process()
def compare_tiny(**parameters: Any) -> Report:
    "Compare the tiny models. `nbs/tiny.ipynb` lists the parameters. Finished runs under `out` are reused."
    settings, shared = split_settings(
        parameters, _SETTINGS | OVERWRITE, ["data", "limit", "seed", "precision", "device", "out"]
    )
    shared, out = analysis_folder(shared, "tiny")
    settings["student_tasks"] = settings["student_tasks"] or settings["tasks"]
    settings["pretrained_tasks"] = settings["pretrained_tasks"] or settings["student_tasks"]
    study = _Study(settings, shared, out, one_each(settings, "augment", "tasks"))
    epochs = one_each(settings, "epochs", "models")
    teacher_epochs = one_each(settings, "teacher_epochs", "tasks")
    with quiet():
        study.check()
    if settings.pop("overwrite"):
        clear_runs(out, [Config(model=settings["teacher"])])
    pretrained = study.run(settings["corpus"], **study.pretraining)
    tasks = [study.on_task(name, epochs, count, pretrained) for name, count in teacher_epochs.items()]
    content = {"settings": settings, "tasks": tasks, "pretrained": pretrained.result}
    result = write_analysis(
        out / "tiny.json", repeating_call(compare_tiny, parameters), shared.get("device"), **content
    )
    return tiny_report(result, out / "tiny.html")
