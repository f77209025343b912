"""How each report in this folder is made. `make reports` remakes all of them, `make reports ONLY=rte` one.

Finished runs under runs/ are reused; delete them to measure again.
"""

import shutil
import sys
from pathlib import Path

from qresearch.cli.notebooks import execute_report
from qresearch.config.errors import suggestion

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FINISHED_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NO_CURVE = {"sparsity_curve": "none"}
REPORTS: dict[str, tuple[str, dict[str, object]]] = {
    "rte": ("train", {"task": "rte"}),
    "benchmark": ("benchmark", {}),
    "sparsity": ("sparsity", {"epochs": "0.2,0.3,0.7,0.8", "lr": "7e-4,3e-4"}),
    "quantization": (
        "train",
        {"task": "sst2", "model": FINISHED_SST2, "method": "none", "quantize": "int8,int4", "predict_unlabelled": False}
        | NO_CURVE,
    ),
    "outliers": (
        "outliers",
        {"task": "sst2", "model": f"{MINILM},EleutherAI/pythia-70m-deduped", "seed": "0,1", "limit": 3200, "epochs": 1},
    ),
    "tiny": (
        "tiny",
        {"epochs": "0,0,0,0,0,0,2,0", "teacher_epochs": 1, "student_tasks": "snips", "corpus_epochs": 6},
    ),
    "qa": ("train", {"task": "squad"} | NO_CURVE),
    "language": (
        "train",
        {"task": "wikitext2", "model": "distilbert/distilgpt2", "limit": 200, "max_length": 256, "batch_size": 2}
        | {"sparsity": 0.5, "pruning": "sparsegpt"}
        | NO_CURVE,
    ),
    "chat": ("train", {"task": "gsm8k", "config": "chat", "limit": 80, "batch_size": 4} | NO_CURVE),
    "graph": (
        "train",
        {"task": "umls", "config": "dift", "limit": 100, "batch_size": 2, "merge": False, "quantize": "none"}
        | NO_CURVE,
    ),
}


def main(names: list[str]) -> None:
    for name in set(names) - set(REPORTS):
        sys.exit(f"There is no report {name!r}. {suggestion(name, REPORTS)}")
    for name in names or REPORTS:
        print(shutil.copyfile(execute_report(*REPORTS[name]), Path(__file__).with_name(f"{name}.html")))


if __name__ == "__main__":
    main(sys.argv[1:])
