"""How well min_precision and suspect_labels do on a task, as docs/checking.md reports it.

    python -m reports.tools.abstaining banking77 --off-topic emotion ag_news --seeds 0 1 2

It prints a line of JSON for each variant and seed.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import qresearch as qr
from qresearch.data.splits import assign_splits, sample_rows
from qresearch.data.task import inputs_of, labels_of
from qresearch.runs.abstention import fit_rule
from qresearch.runs.record import right_rows
from qresearch.serving.abstention import Abstention, mean_levels

RESAMPLES = 200
OFF_TOPIC_ROWS = 500
WRONG_SHARE = 0.05


def holding_share(model: qr.Predictor, task: qr.Task, precision: float) -> float:
    """How often `precision` holds on a resample of the test set, with a rule from a resample of the validation set."""
    splits, own = assign_splits(task), Abstention.of(model.about)
    texts, test_texts = inputs_of(splits.validation), inputs_of(splits.test)
    wording, logits, truths = mean_levels(texts, own.levels), model.outputs(texts), labels_of(splits.validation)
    test_logits = model.outputs(test_texts)
    is_right = test_logits.argmax(1) == labels_of(splits.test)
    generator, held = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        rows = generator.integers(len(texts), size=len(texts))
        rule = fit_rule(precision, own.levels, wording[rows], logits[rows], truths[rows]).rule
        is_answered = np.array([reason is None for reason in rule.reasons(test_texts, test_logits)])
        drawn = generator.integers(len(test_texts), size=len(test_texts))
        held.append(is_right[drawn][is_answered[drawn]].mean() >= precision)
    return float(np.mean(held))


def abstaining(name: str, off_topic: list[str], precision: float, **parameters: Any) -> Iterator[dict[str, Any]]:
    task = qr.load_task(name)
    run = qr.run(name, min_precision=precision, sparsity_curve=[], **parameters)
    others = {other: sample_rows(assign_splits(qr.load_task(other)).test, OFF_TOPIC_ROWS, 0) for other in off_topic}
    for variant, measured in run.record.variants.items():
        model = qr.load(run, variant)
        figures = {"variant": variant, "accuracy": right_rows(run, variant).mean()}
        figures["precision"] = measured.abstention.precision.value
        figures["coverage"] = measured.abstention.coverage.value
        figures["holds"] = holding_share(model, task, precision)
        for other, rows in others.items():
            figures[f"abstains on {other}"] = model.predict(inputs_of(rows)).count(None) / len(rows)
        yield figures


def planted_share(name: str, seed: int) -> float:
    """Some training labels become another class at random. Which share of them is among as many top suspects?"""
    task, generator = qr.load_task(name), np.random.default_rng(seed)
    splits = {"train": task.splits["train"].to_pandas(), "test": assign_splits(task).test.to_pandas()}
    train, classes = splits["train"], len(task.labels)
    wrong = generator.permutation(len(train))[: round(WRONG_SHARE * len(train))]
    train.loc[wrong, "label"] = (train.label[wrong] + generator.integers(1, classes, len(wrong))) % classes
    named = {split: rows.assign(label=pd.Series(task.labels)[rows.label].to_numpy()) for split, rows in splits.items()}
    with tempfile.TemporaryDirectory() as folder:
        # The suspects do not depend on what the run learns, so it is the shortest that there is.
        bare = {"model": "static", "max_steps": 1, "quantize": [], "sparsity_curve": [], "selection_only": True}
        suspects = qr.run(named, **bare, out=Path(folder, "run")).suspect_labels()
    return float(np.isin(wrong, suspects.row[: len(wrong)]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--off-topic", nargs="*", default=[])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--min-precision", type=float, default=0.95)
    flags = parser.parse_args()
    for seed in flags.seeds:
        for figures in abstaining(flags.task, flags.off_topic, flags.min_precision, seed=seed):
            print(json.dumps({"seed": seed} | figures), flush=True)
        print(json.dumps({"seed": seed, "wrong labels found": planted_share(flags.task, seed)}), flush=True)


if __name__ == "__main__":
    main()
