"""A program written against the first release, with every public name. Lines are added here, and never changed.

`test_compatibility.py` runs it in a copy of `format-1`.
"""

import json
from pathlib import Path

import qresearch as qr

given = {"model": "toy", "max_steps": 2, "precision": "fp32"}
task = qr.load_task("rows.csv", text="text", label="label")
assert isinstance(task, qr.Task) and task.labels == ["bad", "good"] and len(task.splits["train"]) > 0
assert qr.Config(lr="1e-3").to_dict()["lr"] == 0.001
assert qr.notebook_parameters({"old": 1, "lr": 2, "seed": ...}, ["old"]) == {"lr": 2}

events = []
run = qr.run(task="rows.csv", **given, quantize=["nf4"], sparsity_curve=[], callbacks=[events.append], out="mine")
assert isinstance(run, qr.Run) and qr.open_run(run.path).result == run.result and events[-1]["event"] == "end"
assert run.predictions("nf4")[0].keys() >= {"row", "label", "prediction"} and run.report().save().is_file()

model = qr.load(run.path, variant="dense", trust_remote_code=False, device="cpu")
assert isinstance(model, qr.Predictor) and model.predict(["good"])[0] in task.labels
assert model.predict_details(["good"])[0]["probability"] >= 0.5 and model.outputs(["good"]).shape == (1, 2)
assert model.model.config.model_type == "bert" and model.tokenizer("good")["input_ids"]
assert "prediction" in qr.predict_file(run.path, "rows.csv", out="labelled.csv", variant="nf4")
assert (qr.export("run", "stock", variant="sparse") / "model.safetensors").is_file()
assert 0.1 < qr.sparsity_for("toy", model_sparsity=0.1) < 1

calls = json.loads(Path("expected.json").read_text())["calls"]
study = qr.sweep(**calls["sweep"], workers=1, backend="local", out="sweep")
assert isinstance(study, qr.Study) and len(study.table) == len(study.runs) == 2 and not study.failed
assert {"task", "seed", "variant", "score", "bytes", "examples_per_second", "path"} <= set(study.table)
assert study.export("table.tex").is_file() and study.report().save().is_file() and study.result["kind"] == "sweep"
assert len(qr.compare([run.path, "run"], out="compared").summary) > 2

search = qr.search(**calls["search"] | {"trials": 3}, out="search")
assert isinstance(search, qr.Search) and search.name == "best" and "lr" in search.best and len(search.table) == 3

small = qr.open_study("shrink")
assert isinstance(small, qr.Shrunk) and small.met and len(small.table) >= len(small.front) > 0
assert small.best.bytes < small.baseline.bytes and qr.load(small.best.path, small.best.variant).predict(["good"])
assert qr.run(**small.config).result["variants"][small.best.variant]["bytes"] > 0

assert qr.outliers("run", rows=16, out="outliers").report().save().is_file()
assert qr.range_test(task="rows.csv", model="toy", steps=10).suggested > 0

# This takes minutes, and has tests of its own. Here it must still know its parameters, and so reach the task.
try:
    qr.shrink(task="absent.csv", max_drop=1, max_bytes=1e6, min_speedup=2, minutes=1, margin=1)
except qr.InputError as error:
    assert "absent.csv" in str(error), error
else:
    raise AssertionError("shrink accepted a missing file")
