"""Other small classifiers: what a user would try in place of `shrink`, each as its manual recommends.

Each trains on the baseline's training set, may tune on its validation set, saves its model into a folder, and returns
the model as loaded from there. Only TF-IDF has features for a pair; the others get the two texts joined.
"""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from datasets import Dataset
from sklearn.svm import LinearSVC

from qresearch.config.files import write_text
from qresearch.data.splits import sample_rows
from qresearch.data.task import labels_of, texts_of
from qresearch.runs.references import tfidf_matrix, tfidf_words


@dataclass(frozen=True)
class Entry:
    "`encoder` is the baseline's starting model, `seconds` the time for tuning, and `device` where torch trains."

    train: Dataset
    validation: Dataset
    encoder: str
    seconds: float
    threads: int
    folder: Path
    device: str = "cpu"


Predict = Callable[[list[tuple[str, ...]]], Any]


def _joined(rows: list[tuple[str, ...]]) -> list[str]:
    return [" | ".join(row) for row in rows]


def tfidf(entry: Entry) -> Predict:
    rows = texts_of(entry.train)
    words = tfidf_words(rows)
    features, held = tfidf_matrix(words, rows), tfidf_matrix(words, texts_of(entry.validation))
    fitted = (LinearSVC(C=strength, random_state=0).fit(features, labels_of(entry.train)) for strength in (0.1, 0.3, 1))
    head = max(fitted, key=lambda model: model.score(held, labels_of(entry.validation)))
    head.coef_ = head.coef_.astype(np.float32)
    joblib.dump((words, head), entry.folder / "model.joblib")
    words, head = joblib.load(entry.folder / "model.joblib")
    return lambda rows: head.predict(tfidf_matrix(words, rows))


def _spaced(rows: list[tuple[str, ...]]) -> list[str]:
    """In lower case, with punctuation set apart, as in fastText's tutorial."""
    return [" ".join(re.findall(r"\w+|\S", text.lower())) for text in _joined(rows)]


def fasttext(entry: Entry) -> Predict:
    """It tunes itself, and is then quantized with its 20,000 best features; tuning for a size would spend all its time
    on quantizing."""
    library = import_module("fasttext")
    with tempfile.TemporaryDirectory() as scratch:
        for name, rows in (("train", entry.train), ("validation", entry.validation)):
            lines = [
                f"__label__{label} {text}\n"
                for label, text in zip(labels_of(rows), _spaced(texts_of(rows)), strict=True)
            ]
            write_text(Path(scratch, name), "".join(np.random.default_rng(0).permutation(lines)))
        tuning = {"autotuneValidationFile": f"{scratch}/validation", "autotuneDuration": round(entry.seconds)}
        model = library.train_supervised(f"{scratch}/train", **tuning, thread=entry.threads, verbose=0)
        model.quantize(f"{scratch}/train", qnorm=True, retrain=True, cutoff=20_000, thread=entry.threads, verbose=0)
    model.save_model(str(entry.folder / "model.ftz"))
    model = library.load_model(str(entry.folder / "model.ftz"))
    return lambda rows: [
        int(labels[0].removeprefix("__label__")) if labels else 0 for labels in model.predict(_spaced(rows))[0]
    ]


@cache
def _distilled(encoder: str, device: str) -> Any:
    return import_module("model2vec.distill").distill(encoder, device=device)


def model2vec(entry: Entry) -> Predict:
    """It distils static embeddings from the encoder, and trains them with a small head."""
    model = import_module("model2vec.train").StaticModelForClassification.from_static_model(
        model=_distilled(entry.encoder, entry.device)
    )
    model.fit(
        _joined(texts_of(entry.train)),
        [str(label) for label in labels_of(entry.train)],
        X_val=_joined(texts_of(entry.validation)),
        y_val=[str(label) for label in labels_of(entry.validation)],
        device=entry.device,
    )
    model.to_pipeline().save_pretrained(str(entry.folder))
    pipeline = import_module("model2vec.inference").StaticModelPipeline.from_pretrained(str(entry.folder))
    return lambda rows: pipeline.predict(_joined(rows), use_multiprocessing=False).astype(int)


def setfit(entry: Entry) -> Predict:
    """It tunes the encoder on pairs of rows, whose number grows with the square of theirs. It gets 1,600 pairs, from at
    most 10,000 rows, and fits its logistic head on those rows."""
    library = import_module("setfit")
    rows = sample_rows(entry.train, 10_000, seed=0)
    model = library.SetFitModel.from_pretrained(entry.encoder, device=entry.device)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "max_steps": 100,
            "batch_size": 16,
            "save_strategy": "no",
            "report_to": "none",
            "show_progress_bar": False,
        }
        given = Dataset.from_dict({"text": _joined(texts_of(rows)), "label": labels_of(rows)})
        library.Trainer(model=model, args=library.TrainingArguments(scratch, **settings), train_dataset=given).train()
    model.save_pretrained(str(entry.folder))
    model = library.SetFitModel.from_pretrained(str(entry.folder), device="cpu")
    return lambda rows: model.predict(_joined(rows), as_numpy=True)


RIVALS: dict[str, Callable[[Entry], Predict]] = {
    "tfidf": tfidf,
    "fasttext": fasttext,
    "model2vec": model2vec,
    "setfit": setfit,
}
