"""An embedder's `int8`, beside sentence-transformers' own ONNX int8, on SciFact's texts and one thread.

    OMP_NUM_THREADS=1 python -m reports.tools.encoding_speed RUN PYTHON

PYTHON is that of an environment with `sentence-transformers[onnx]`, which asks for an older transformers than ours.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time

import qresearch as qr

PEER = """
import json, sys, time
import onnxruntime, torch
from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model

torch.set_num_threads(1)
name, folder = sys.argv[1:]
(model := SentenceTransformer(name, backend="onnx", model_kwargs={"export": True})).save(folder)
target = "avx512_vnni" if torch.cpu._is_vnni_supported() else "avx2"
export_dynamic_quantized_onnx_model(model, target, folder, file_suffix="int8")
(options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
settings = {"file_name": "onnx/model_int8.onnx", "session_options": options}
model = SentenceTransformer(folder, backend="onnx", model_kwargs=settings)
for line in sys.stdin:
    texts, began = json.loads(line), time.perf_counter()
    model.encode(texts)
    print("seconds", time.perf_counter() - began, flush=True)
"""


def main(run: str, python: str) -> None:
    task, ours = qr.load_task("scifact"), qr.load(run, "int8")
    works = {"queries": task.splits["test"]["text"][:], "documents": task.corpus["text"][:128]}
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-c", PEER, qr.open_run(run).result["config"]["model"], folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            for name, texts in works.items():
                ratios = []
                for _ in range(6):  # The first round warms up.
                    print(json.dumps(texts), file=peer.stdin, flush=True)
                    theirs = next(float(line.split()[1]) for line in peer.stdout if line.startswith("seconds"))
                    began = time.perf_counter()
                    ours.encode(texts)
                    ratios.append(theirs / (time.perf_counter() - began))
                kept = ratios[1:]
                print(f"{name}: {statistics.median(kept):.2f}× ({min(kept):.2f} to {max(kept):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
