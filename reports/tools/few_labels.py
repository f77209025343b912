"""What a run scores on a task's test set with the classes' names, its texts, and only so many labels of each class.

    python -m reports.tools.few_labels banking77 --shots 0 1 2 8 --seeds 3

A seed draws the labelled rows. With none there is nothing to draw, so that run is made once.
"""

import argparse
import statistics
import tempfile

import pandas as pd
from datasets import Dataset, concatenate_datasets

import qresearch as qr
from qresearch.config.messages import quiet
from qresearch.data.splits import assign_splits
from qresearch.data.task import column, labels_of


def as_table(rows: Dataset, names: list[str]) -> pd.DataFrame:
    return pd.DataFrame({"text": column(rows, "text"), "label": [names[index] for index in labels_of(rows)]})


def with_few_labels(table: pd.DataFrame, shots: int, seed: int) -> pd.DataFrame:
    kept = table.sample(frac=1, random_state=seed).groupby("label").head(shots).index
    return table.assign(label=table.label.where(table.index.isin(kept), ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--shots", type=int, nargs="+", default=[0, 1, 2, 8])
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()

    task = qr.load_task(asked.task)
    splits = assign_splits(task)
    train = as_table(concatenate_datasets([splits.train, splits.validation]), task.labels)
    test = as_table(splits.test, task.labels)
    for shots in asked.shots:
        scores = []
        for seed in range(asked.seeds if shots else 1):
            rows = {"train": with_few_labels(train, shots, seed), "test": test}
            with tempfile.TemporaryDirectory() as out, quiet():
                run = qr.run(rows, labels=task.labels, seed=seed, quantize="none", sparsity_curve=[], out=out)
                result = run.record
            scores.append(100 * result.main_variant.metrics["accuracy"])
            print(f"{shots} of each class, seed {seed}: {scores[-1]:.1f}, {result.training.frozen or 'fine-tuned'}")
        print(f"{shots} of each class: {statistics.mean(scores):.1f}", flush=True)


if __name__ == "__main__":
    main()
