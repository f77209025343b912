"""Writes what sentence-transformers' ONNX backend makes of cases.json to answers.json."""

import json
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

answers = {}
for name, case in json.loads(Path("cases.json").read_text()).items():
    if case["kind"] == "vectors":
        answers[name] = SentenceTransformer(name, backend="onnx").encode_query(case["inputs"]).tolist()
    else:
        scores = CrossEncoder(name, backend="onnx").predict(case["inputs"], activation_fn=torch.nn.Identity())
        answers[name] = scores[:, None].tolist()
Path("answers.json").write_text(json.dumps(answers))
