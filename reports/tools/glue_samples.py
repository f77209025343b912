"""The tasks of the outlier report: samples of SST-2 and MRPC on which BERT-base trains in minutes on one core.

    python -m reports.tools.glue_samples

Both classes have about the same number of rows, so that a weakly trained model cannot score well by always naming one.
"""

from pathlib import Path

from datasets import Dataset

from qresearch import load_task
from qresearch.config.files import write_text
from qresearch.data.splits import assign_splits, sample_shots
from qresearch.data.task import joined_texts

FOLDER = Path("runs/samples")
ROWS_OF_EACH_CLASS = {
    "sst2": {"train": 400, "dev": 16, "test": 150},
    "mrpc": {"train": 144, "dev": 8, "test": 64},
}
MOST_WORDS = {"mrpc": 34}  # Training time grows with the tokens, and this leaves 60 test pairs of the rarer class.


def short_rows(split: Dataset, most_words: int) -> Dataset:
    return split.select([row for row, text in enumerate(joined_texts(split)) if len(text.split()) <= most_words])


def write_sample(name: str) -> None:
    """Its test rows are from GLUE's dev set, and the others from its training set."""
    task = load_task(name)
    splits = assign_splits(task)
    for split, rows in {"train": splits.train, "dev": splits.validation, "test": splits.test}.items():
        if name in MOST_WORDS:
            rows = short_rows(rows, MOST_WORDS[name])
        table = sample_shots(rows, ROWS_OF_EACH_CLASS[name][split], seed=0).to_pandas()
        table["label"] = [task.labels[label] for label in table["label"]]
        write_text(FOLDER / name / f"{split}.csv", table.to_csv(index=False))


if __name__ == "__main__":
    for task_name in ROWS_OF_EACH_CLASS:
        write_sample(task_name)
