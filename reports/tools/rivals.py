"""Other small classifiers: what a user would try in place of `shrink`, each as its manual has it."""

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


# A rival trains on the baseline's training rows, may choose on its validation rows, and saves what it needs to answer
# into a folder. It returns the model as loaded from there. Only TF-IDF has features for a pair; the others get the two
# texts joined.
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
    words = tfidf_words(rows := texts_of(entry.train))
    features, held = tfidf_matrix(words, rows), tfidf_matrix(words, texts_of(entry.validation))
    fitted = (LinearSVC(C=strength, random_state=0).fit(features, labels_of(entry.train)) for strength in (0.1, 0.3, 1))
    head = max(fitted, key=lambda found: found.score(held, labels_of(entry.validation)))
    head.coef_ = head.coef_.astype(np.float32)
    joblib.dump((words, head), entry.folder / "model.joblib")
    words, head = joblib.load(entry.folder / "model.joblib")
    return lambda rows: head.predict(tfidf_matrix(words, rows))


# fastText tunes itself, and is then quantized with its 20,000 best features; tuning for a size would spend all its
# time on quantizing. Its text is in lower case, with punctuation set apart, as in its tutorial.
def _spaced(rows: list[tuple[str, ...]]) -> list[str]:
    return [" ".join(re.findall(r"\w+|\S", text.lower())) for text in _joined(rows)]


def fasttext(entry: Entry) -> Predict:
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
        int(found[0].removeprefix("__label__")) if found else 0 for found in model.predict(_spaced(rows))[0]
    ]


# model2vec distils static vectors from the encoder, and trains them with a small head.
@cache
def _distilled(encoder: str, device: str) -> Any:
    return import_module("model2vec.distill").distill(encoder, device=device)


def model2vec(entry: Entry) -> Predict:
    model = import_module("model2vec.train").StaticModelForClassification.from_static_model(
        model=_distilled(entry.encoder, entry.device)
    )
    (texts, labels), (held, truths) = (
        (_joined(texts_of(rows)), list(map(str, labels_of(rows)))) for rows in (entry.train, entry.validation)
    )
    model.fit(texts, labels, X_val=held, y_val=truths, device=entry.device)
    model.to_pipeline().save_pretrained(str(entry.folder))
    pipeline = import_module("model2vec.inference").StaticModelPipeline.from_pretrained(str(entry.folder))
    return lambda rows: pipeline.predict(_joined(rows), use_multiprocessing=False).astype(int)


# SetFit tunes the encoder on pairs of rows, whose number grows with the square of theirs. It gets 1,600 pairs, from at
# most 10,000 rows, and fits its logistic head on those rows.
def setfit(entry: Entry) -> Predict:
    library, rows = import_module("setfit"), sample_rows(entry.train, 10_000, seed=0)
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
