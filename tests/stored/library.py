"""A program written against the second release, with the names that it added. Lines are added here, and never changed.

`test_compatibility.py` runs it in a copy of `format-1`.
"""

import torch
from transformers import Trainer, TrainingArguments

import qresearch as qr

task, stored = qr.load_task("rows.csv"), qr.load("run", "dense")
model, tokenizer = stored.model, stored.tokenizer

before = qr.evaluate(model, task, tokenizer=tokenizer, split="validation", limit=4, max_length=16, seed=0)
assert isinstance(before, qr.Evaluation) and before.interval[0] <= before.metrics[before.metric] <= before.interval[1]
assert qr.prune(model, 0.25, method="wanda", calibration=task, tokenizer=tokenizer, pattern="unstructured") is model
small = qr.quantize(model, "int8", calibration=["good", "bad"], tokenizer=tokenizer, out="small", overwrite=True)
assert qr.evaluate(small, task, split="validation", limit=4, against=before).difference.keys() == {"value", "interval"}

callback = qr.SparsityCallback(0.5, method="gradual", prune_start=0, prune_end=0.5, prune_every=1)
rows = task.splits["train"].map(lambda row: tokenizer(row["text"]))
arguments = TrainingArguments("trainer", max_steps=2, use_cpu=True, save_strategy="no")
Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[callback]).train()
assert callback.sparsity == 0.5 and callback.masks


class Sign(qr.Objective):
    metrics = ("right",)

    @classmethod
    def read(cls, raw):
        frames = raw.frames()
        return raw.task({name: frame.assign(label=2.0 * (frame.label == "good") - 1) for name, frame in frames.items()})

    def loss(self, outputs, targets):
        return torch.relu(1 - outputs[:, 0] * targets)

    def decode(self, outputs):
        return [{"prediction": 1.0 if value > 0 else -1.0} for value in outputs[:, 0]]

    def score(self, outputs, targets):
        return {"right": (outputs[:, 0] * targets > 0).mean()}


def by_size(model, target, calibration):
    assert next(calibration.batches(model.device))["input_ids"].dim() == 2 and target.sparsity == 0.5
    return {name: layer.weight.abs() for name, layer in target.layers(model).items()}


qr.register_objective("sign", Sign)
qr.register_task("signs", "rows.csv", objective="sign")
qr.register_pruning("by_size", by_size, calibrated=True)
qr.register_quantizer("fp16", lambda model, calibration: model.half(), calibrated=False, overwrite=True)
qr.register_metric("rows", lambda truths, predictions: len(truths), objective="sign", higher_is_better=False, raw=True)
given = {"max_steps": 2, "sparsity": 0.5, "pruning": "by_size", "quantize": "fp16", "sparsity_curve": [], "out": "new"}
experiment = qr.Experiment("signs", model="toy", **given, overwrite=True)
assert experiment.task.name == "signs" and experiment.train().load("dense").predict(["good"])[0] in (-1, 1)
assert experiment.prune().facts["sparsity"] == 0.5 and experiment.quantize().paths["fp16"].is_dir()
assert experiment.measure().result["variants"]["fp16"]["metrics"].keys() == {"right", "loss", "rows"}

bare = {"method": "none", "quantize": [], "sparsity_curve": []}
assert qr.run("rows.csv", model=model, tokenizer=tokenizer, **bare).result["main"] == "sparse"
assert {"path", "status", "task", "model", "metric", "score", "bytes"} <= set(qr.list_runs("."))
both = qr.evaluate_models(["run", small], "rows.csv", variant="dense")
assert len(both.evaluations) == 2 and {"label", "difference", "low", "high"} <= set(both.per_class)
assert both.left_out and {"row", "text", "label"} <= set(both.changed)
