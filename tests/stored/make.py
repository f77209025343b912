"""Write the run and studies that later releases must open: `python tests/stored/make.py tests/stored/format-N`.

Run it once for a new format. The folders of released formats are never made again or edited.
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import qresearch as qr
from qresearch.config.files import remove
from qresearch.models.toys import save_toy
from qresearch.studies.shrink.candidates import candidates_for

TEXTS = ["good good", "the bad bad", "was the 7"]
SHARED = {
    "task": "rows.csv",
    "model": "toy",
    "batch_size": 8,
    "max_steps": 12,
    "precision": "fp32",
    "calibration_rows": 8,
}
BARE = {"quantize": [], "sparsity_curve": []}
CALLS = {
    "run": SHARED | {"lr": 0.01, "method": "lora", "sparsity": 0.5, "pruning": "wanda", "quantize": ["int8", "native"]},
    "unfinished": SHARED | BARE | {"lr": 0.01, "sparsity": 0.5, "baseline": False},
    "sweep": SHARED | BARE | {"lr": 0.01, "seed": [0, 1]},
    "search": SHARED | BARE | {"space": "lr=1e-3..1e-1:log", "trials": 2, "name": "best"},
    "shrink": SHARED | {"lr": 0.01, "max_drop": 100},
}


def stop(event):
    if event["event"] == "step" and event["step"] == 6:
        raise KeyboardInterrupt


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    Path("settings.ini").write_text("[DEFAULT]\n")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
    save_toy(Path("toy"), max_position_embeddings=16, vocab_size=600, **sizes)
    words = ["good", "bad"] * 20
    pd.DataFrame({"text": [f"{n} {word} {word}" for n, word in enumerate(words)], "label": words}).to_csv(
        "rows.csv", index=False
    )
    run = qr.run(**CALLS["run"], out="run")
    try:
        qr.run(**CALLS["unfinished"], out="unfinished", callbacks=stop)
    except KeyboardInterrupt:
        qr.sweep(**CALLS["sweep"], out="sweep")
    qr.search(**CALLS["search"], out="search")
    with patch("qresearch.studies.shrink.candidates_for", lambda *given: candidates_for(*given)[:2]):
        qr.shrink(**CALLS["shrink"], out="shrink")
    outputs = {name: qr.load(run, name).outputs(TEXTS).tolist() for name in run.result["variants"]}
    Path("expected.json").write_text(json.dumps({"calls": CALLS, "texts": TEXTS, "outputs": outputs}, indent=1) + "\n")
    # None of these is needed to open them.
    for pattern in ("**/report.html", "**/README.md", "**/predict.py", "**/.lock", "*/trainings"):
        for path in list(Path().glob(pattern)):
            remove(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
