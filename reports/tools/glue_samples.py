"""The tasks of the outlier report: samples of SST-2 and MRPC on which BERT-base trains in minutes on one core.

    python -m reports.tools.glue_samples

Both classes have about the same number of rows, so that a weakly trained model cannot score well by always naming one.
"""

from pathlib import Path

from qresearch import load_task
from qresearch.config.files import write_text
from qresearch.data.splits import assign_splits, sample_shots

FOLDER = Path("runs/samples")
ROWS_OF_EACH_CLASS = {
    "sst2": {"train": 800, "dev": 16, "test": 300},
    "mrpc": {"train": 320, "dev": 8, "test": 128},
}


def write_sample(name: str) -> None:
    """Its test rows are from GLUE's dev set, and the others from its training set."""
    task = load_task(name)
    splits = assign_splits(task)
    for split, rows in {"train": splits.train, "dev": splits.validation, "test": splits.test}.items():
        table = sample_shots(rows, ROWS_OF_EACH_CLASS[name][split], seed=0).to_pandas()
        table["label"] = [task.labels[label] for label in table["label"]]
        write_text(FOLDER / name / f"{split}.csv", table.to_csv(index=False))


if __name__ == "__main__":
    for task_name in ROWS_OF_EACH_CLASS:
        write_sample(task_name)
