"""What the command line does before it imports torch, and what it prints last."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import qresearch as qr
from qresearch.cli.main import main

SCRIPT = """import io, json, sys
from contextlib import redirect_stderr, redirect_stdout
from qresearch.cli.main import main
for command in json.loads(sys.argv[1]):
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        status = main(command)
    print(json.dumps([status, output.getvalue()]))
    assert not {"torch", "transformers"} & set(sys.modules), command"""


def without_torch(commands):
    """The status and the output of each command, from a process that must not import torch."""
    arguments = json.dumps([shlex.split(command) for command in commands])
    return map(json.loads, subprocess.check_output([sys.executable, "-c", SCRIPT, arguments]).splitlines())


def test_mistakes_are_reported_without_torch(dense):
    run = shlex.quote(str(dense.path))
    mistakes = {
        "train --quantize int9": "Unknown quantizer 'int9'",
        "sweep --task sample,absent.csv": "absent.csv",
        "shrink --max-drop little": "max_drop",
        "search --trials 0": "trials",
        f"predict {run} absent.csv": "absent.csv",
        f"predict {run} absent.csv --varient int8": "Did you mean 'variant'?",
        f"predict {run} rows.csv --variant int9": "no variant 'int9'",
        f"predict {run} rows.csv --top-k many": "top_k",
        "predict absent rows.csv": "no folder absent",
        "export absent out": "no folder absent",
        "export absent model.c": "no folder absent",
        f"export {run} out --variant int9": "no variant 'int9'",
        f"export {run} rows.csv": "is not empty",
    }
    for command in ("train", "shrink", "sweep", "search"):
        mistakes[f"{command} --task absent.csv"] = "absent.csv"
        mistakes[f"{command} --task emotoin"] = "emotion"
        mistakes[f"{command} --sparsty 0.5"] = "Did you mean 'sparsity'?"
        mistakes[f"{command} --lr fast"] = "lr"
    Path("rows.csv").write_text("text\ngood\n")
    for (command, words), (status, output) in zip(mistakes.items(), without_torch(mistakes), strict=True):
        assert status == 2 and words in output, command


def test_int8_predicts_a_file_without_torch(dense):
    texts = ["the good good", "was bad bad", "good"]
    Path("rows.csv").write_text("\n".join(["text", *texts]))
    ((status, output),) = without_torch(
        [f"predict {shlex.quote(str(dense.path))} rows.csv --variant int8 --format jsonl"]
    )
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert status == 0 and [row["prediction"] for row in rows] == qr.load(dense, "int8").predict(texts)


def test_train_ends_with_a_summary_and_a_command_that_exports(quick, capfd):
    flags = ["--task", str(quick["task"]), "--model", quick["model"], "--max-steps", "1", "--sparsity-curve", "none"]
    assert main(["train", *flags, "--out", "my run"]) == 0
    printed = capfd.readouterr()
    *_, header, dense, int8, _, command = printed.err.splitlines()
    assert printed.out == "my run/report.html\n"
    assert "accuracy" in header and "MB" in header and "rows/s" in header and dense.startswith("dense")
    assert f"{qr.open_run('my run').result['variants']['int8']['ship_bytes'] / 1e6:.3f}" in int8
    assert main(shlex.split(command)[1:]) == 0 and Path("OUT/onnx/model.onnx").is_file()
