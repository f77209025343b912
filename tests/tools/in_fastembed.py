"""Writes what fastembed, and predict.py beside it, make of cases.json to answers.json."""

import json
import runpy
from pathlib import Path

import onnxruntime
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from fastembed.rerank.cross_encoder import TextCrossEncoder

assert onnxruntime.__version__ == "1.22.0"
answers = {}
for name, case in json.loads(Path("cases.json").read_text()).items():
    source, inputs = ModelSource(hf=f"nobody/{name}"), case["inputs"]
    if case["kind"] == "vectors":
        TextEmbedding.add_custom_model(f"our-{name}", PoolingType.MEAN, case["normalize"], source, dim=case["width"])
        model = TextEmbedding(f"our-{name}", specific_model_path=name)
        answers[name] = [vector.tolist() for vector in model.embed([case["prompt"] + text for text in inputs])]
    elif case["kind"] == "pairs":
        TextCrossEncoder.add_custom_model(f"our-{name}", source)
        model = TextCrossEncoder(f"our-{name}", specific_model_path=name)
        answers[name] = [[score] for score in model.rerank_pairs(list(map(tuple, inputs)))]
    else:
        answers[name] = runpy.run_path(f"{name}/predict.py")["load"]().outputs(inputs).tolist()
Path("answers.json").write_text(json.dumps(answers))
