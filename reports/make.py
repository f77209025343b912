"""How each report in this folder is made. `make reports` remakes all of them, `make reports ONLY=rte` one.

Finished runs under runs/ are reused; delete them to measure again.
"""

import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import papermill

from qresearch.config.errors import suggestion
from qresearch.config.files import write_text
from qresearch.models.architectures import ARCHITECTURES
from qresearch.report.page import Report, table, tag


class Entry(NamedTuple):
    """The `notebook` is executed with each of `calls`, and the pages are joined."""

    about: str
    notebook: str
    calls: list[dict[str, object]]


FOLDER = Path(__file__).parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
FINISHED_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OUTLIER_MODELS = "openai-community/gpt2,google-bert/bert-base-uncased,distilbert/distilbert-base-uncased"
NO_CURVE = {"sparsity_curve": "none"}
NO_EXTRAS = NO_CURVE | {"predict_unlabelled": False}
SCOREBOARD = {"tuning_seconds": 60, "without": "sst2:setfit,news:setfit,mrpc:model2vec,mrpc:setfit"}
REPORTS = {
    "rte": Entry("One run with the defaults on RTE: dense and int8", "train", [{"task": "rte"}]),
    "scoreboard": Entry("shrink for size and for speed, beside other small classifiers", "scoreboard", [SCOREBOARD]),
    "shrink": Entry(
        "The scoreboard's search: the smallest model within one point of MiniLM",
        "scoreboard",
        [SCOREBOARD],
    ),
    "glue": Entry(
        "Four GLUE tasks: dense, pruned and int8, beside published figures",
        "sweep",
        [
            {"task": "rte,mrpc,stsb,cola", "sparsity": 0.5, "pruning": "sparsegpt", "workers": 2}
            | {"calibration_rows": 128}
            | NO_EXTRAS
        ],
    ),
    "benchmark": Entry(
        "Training, QLoRA and scores, against stock transformers and peft", "benchmark", [{"training_only": True}]
    ),
    "serving": Entry(
        "Prediction speed, against stock transformers, ONNX Runtime, OpenVINO and CTranslate2",
        "benchmark",
        [
            {"prediction_only": True, "rounds": 7, "steps": 5, "graphs": ",".join(ARCHITECTURES)}
            | dict.fromkeys(("decoder", "chat_tasks", "score_tasks"), "none")
        ],
    ),
    "training": Entry(
        "Training speed alone, against the stock Trainer",
        "benchmark",
        [
            {"training_only": True, "steps": 2, "rounds": 3}
            | dict.fromkeys(("decoder", "chat_tasks", "score_tasks"), "none")
        ],
    ),
    "qlora": Entry(
        "QLoRA's speed and memory, against the stock Trainer with peft",
        "benchmark",
        [{"training_only": True, "steps": 2} | dict.fromkeys(("tasks", "decoder", "score_tasks"), "none")],
    ),
    "recipe": Entry(
        "The recipe for sparsity: Banking77 and emotion at 90%, emotion at 2:4, and MRPC at 80% with two models",
        "train",
        [
            call | {"quantize": "none"} | NO_EXTRAS
            for call in (
                {"task": "banking77", "sparsity": 0.9, "model": MINILM},
                {"task": "emotion", "sparsity": 0.9, "model": MINILM},
                {"task": "emotion", "pattern": "2:4", "model": MINILM},
                {"task": "mrpc", "sparsity": 0.8, "model": MINILM},
                {"task": "mrpc", "sparsity": 0.8},
            )
        ],
    ),
    "sparsity": Entry(
        "Every pruning method and the recipe, from 50% to 97%, on a two-layer BERT, over two seeds",
        "sparsity",
        [
            {"tasks": "banking77", "model": SMALL_BERT, "epochs": 3, "structured_epochs": 3}
            | {"sparsities": "0.5,0.8,0.9,0.97", "structured_sparsities": "0.5,0.8,0.9"}
            | {"seeds": "0,1", "lr": 1.25e-3}  # The recipe's rate.
        ],
    ),
    "sparsity-minilm": Entry(
        "Seven pruning methods on MiniLM, with under an epoch of training",
        "sparsity",
        [
            {"methods": "gradual,static,rigl,magnitude,wanda,sparsegpt,structured"}
            | {"model": MINILM, "head_start": "random", "lazy_embeddings": False}
            | {"epochs": "0.2,0.3,0.7,0.8", "lr": "7e-4,3e-4", "out": "runs/sparsity-minilm"}
        ],
    ),
    "quantization": Entry(
        "A finished DistilBERT for SST-2, in int8 and int4",
        "train",
        [{"task": "sst2", "model": FINISHED_SST2, "method": "none", "quantize": "int8,int4"} | NO_EXTRAS],
    ),
    "outliers": Entry(
        "Outlier dimensions before and after fine-tuning, across tasks and seeds",
        "outliers",
        [
            {"tasks": "sst2,mrpc", "model": OUTLIER_MODELS, "seed": "0,1", "rows": 1000}
            | {"limit": 8000, "epochs": 2, "lr": 5e-5, "head_start": "random"}
        ],
    ),
    "tiny": Entry(
        "EmbBERT and its kin, and the static students: score against bytes on five tasks",
        "tiny",
        [
            {"tasks": "nlu,limit,snips,emotion,sst2", "teacher_epochs": "0,1,1,1,1", "augment": "2,2,2,2,0"}
            | {"models": "nano-embedder,embbert-nano,embbert", "static": "static,static-conv"}
            | {"pretrained_tasks": "snips", "corpus_epochs": 6}
        ],
    ),
    "multilabel": Entry(
        "Several labels for each text: GoEmotions",
        "train",
        [{"task": "goemotions", "select_by": "macro_f1", "out": "runs/goemotions"} | NO_CURVE],
    ),
    "multilabel-shrink": Entry(
        "The best model for GoEmotions in 2 MB",
        "shrink",
        [
            {"task": "goemotions", "select_by": "macro_f1", "model": "runs/goemotions", "method": "none"}
            | {"max_bytes": 2_000_000, "minutes": 12}
        ],
    ),
    "tagging": Entry(
        "Entities in CoNLL-2003, with the defaults and by a finished BERT, and parts of speech",
        "train",
        [
            {"task": "conll2003"} | NO_CURVE,
            {"task": "conll2003", "model": "dslim/bert-base-NER", "method": "none"} | NO_CURVE,
            {"task": "ud_ewt"} | NO_CURVE,
        ],
    ),
    "embedding": Entry(
        "Searching SciFact with MiniLM, fine-tuned and as it is, and with smaller vectors",
        "train",
        [{"task": "scifact"} | NO_CURVE, {"task": "scifact", "method": "none"} | NO_CURVE],
    ),
    "rerank": Entry("Reranking the answers of WikiQA", "train", [{"task": "wikiqa"} | NO_CURVE]),
    "qa": Entry("Question answering on SQuAD", "train", [{"task": "squad"} | NO_CURVE]),
    "language": Entry(
        "A language model, pruned by SparseGPT",
        "train",
        [
            {"task": "wikitext2", "model": "distilbert/distilgpt2", "limit": 200, "max_length": 256, "batch_size": 2}
            | {"sparsity": 0.5, "pruning": "sparsegpt"}
            | NO_CURVE
        ],
    ),
    "chat": Entry(
        "SmolLM2-135M learns to turn requests into JSON, and runs as GGUF",
        "train",
        [
            {"task": "runs/snips-requests", "method": "lora", "lr": 1e-3, "quantize": "f16,q8_0,q4_0"}
            | {"max_new_tokens": 96, "reply_rows": 200}
            | NO_CURVE
        ],
    ),
    "graph": Entry(
        "Knowledge-graph completion",
        "train",
        [
            {"task": task, "method": "qlora", "merge": False, "quantize": "none"} | NO_CURVE
            for task in ("wn18rr", "umls")
        ],
    ),
}


def rendered(notebook: str, call: dict[str, object]) -> Path:
    """The page whose path the notebook's last cell prints."""
    with tempfile.TemporaryDirectory() as scratch:
        source = FOLDER.parent / "nbs" / f"{notebook}.ipynb"
        executed = papermill.execute_notebook(source, Path(scratch, source.name), call, progress_bar=False)
    printed = "".join(output["text"] for output in executed.cells[-1].outputs if output.get("name") == "stdout")
    return Path(printed.strip())


def one_page(pages: list[str]) -> str:
    """Links to the runs' own reports become text, since the runs are not in this folder."""
    later = "".join(page.partition("</style>")[2].partition("</body>")[0] for page in pages[1:])
    return re.sub(r'<a href="[^"]*">(.*?)</a>', r"\1", pages[0].replace("</body>", f"{later}</body>"))


def index() -> Report:
    rows = [[tag("a", name, href=f"{name}.html"), entry.about] for name, entry in REPORTS.items()]
    lead = "Each is one self-contained page from real runs, and ends with the call that repeats it."
    return Report(
        "qresearch reports",
        {"lead": tag("p", lead), "list": table(["report", "what it shows"], rows, "prose")},
        FOLDER / "index.html",
    )


def main(names: list[str]) -> None:
    for name in set(names) - {*REPORTS, "index"}:
        sys.exit(f"There is no report {name!r}. {suggestion(name, REPORTS)}")
    for name in (name for name in names or REPORTS if name != "index"):
        _, notebook, calls = REPORTS[name]
        if name == "chat":
            runpy.run_path(str(FOLDER / "snips_requests.py"), run_name="__main__")
        files = [rendered(notebook, call) for call in calls]
        if notebook == "scoreboard":  # Its results are kept, and its pages are rendered from those.
            results = str(files[0].with_suffix(".json").resolve())
            subprocess.run(
                [sys.executable, "-m", "reports.tools.scoreboard_page", results], cwd=FOLDER.parent, check=True
            )
            continue
        if name in ("graph", "outliers"):  # Likewise.
            folders = [str(file.parent.resolve()) for file in files]
            subprocess.run([sys.executable, "-m", "reports.tools.papers_page", *folders], cwd=FOLDER.parent, check=True)
            continue
        write_text(target := FOLDER / f"{name}.html", one_page([file.read_text(encoding="utf-8") for file in files]))
        print(target)
    print(index().save())


if __name__ == "__main__":
    main(sys.argv[1:])
