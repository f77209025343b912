"""The same weights in ONNX Runtime, OpenVINO and CTranslate2, each as its manual recommends.

A runtime goes from text to logits, and gets what helps us: the tokenizer without transformers around it, rows sorted by
length in batches of about 256 tokens, and for many rows a batch on each core. It finds the model in `folder/dense`, and
its traced graph beside that. All but ONNX Runtime need `pip install ".[peers]"`.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from qresearch.config.files import read_json, write_json
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.patches import using_attention
from qresearch.serving.model import onnxruntime

Batch = dict[str, np.ndarray]
Runs = Callable[[list[Batch]], list[np.ndarray]]


def _batches(tokenizer: Tokenizer, inputs: list, names: list[str]) -> tuple[list[Batch], np.ndarray]:
    "And the order that puts their rows back."
    rows = tokenizer.encode_batch_fast(inputs)
    lengths = np.array([len(row) for row in rows])
    order = np.argsort(lengths)
    batches = []
    parts = np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // 256)) + 1) if len(rows) > 1 else [order]
    for part in parts:
        for row in part:
            rows[row].pad(lengths[part[-1]])
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        batches.append({name: np.array([getattr(rows[row], fields[name]) for row in part]) for name in names})
    return batches, np.argsort(order)


def save_traced(model: PreTrainedModel, tokenizer: Any, max_length: int, folder: Path) -> None:
    "With eager attention and opset 17, which the optimizers recognise."
    alone = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    alone.enable_truncation(max_length)
    alone.no_padding()
    alone.save(str(folder / "tokenizer.json"))
    example = dict(tokenizer(["a b c", "a"], padding=True, return_tensors="pt"))
    names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in example]
    write_json(folder / "inputs.json", names)
    options: dict[str, Any] = {"input_names": names, "dynamic_axes": {name: {0: "rows", 1: "tokens"} for name in names}}
    with warnings.catch_warnings(action="ignore"), using_attention(model.config, "eager"):
        torch.onnx.export(
            model.cpu().eval(), (), folder / "traced.onnx", kwargs=example, opset_version=17, dynamo=False, **options
        )


def _save_onnxruntime(model: PreTrainedModel, folder: Path, calibration: list[Batch]) -> None:
    """Its transformer optimizer, and then `quantize_dynamic`."""
    onnxruntime()
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    sizes = {"num_heads": model.config.num_attention_heads, "hidden_size": model.config.hidden_size}
    optimize_model(str(folder / "traced.onnx"), "bert", opt_level=0, **sizes).save_model_to_file(
        str(folder / "fused.onnx")
    )
    quantize_dynamic(folder / "fused.onnx", folder / "dynamic.onnx", extra_options={"DefaultTensorType": 1})


def _open_onnxruntime(folder: Path, threads: int, singly: bool) -> Runs:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads if singly else 1
    session = onnxruntime().InferenceSession(folder / "dynamic.onnx", options, providers=["CPUExecutionProvider"])
    spread: Any = map if singly else ThreadPoolExecutor(threads).map
    return lambda batches: list(spread(lambda batch: session.run(None, batch)[0], batches))


def _intel(module: str) -> Any:
    """OpenVINO and NNCF report their use to Intel unless told not to."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    os.environ.setdefault("NNCF_CI", "1")
    return import_module(module)


def _save_openvino(quantized: bool, model: PreTrainedModel, folder: Path, calibration: list[Batch]) -> None:
    graph = _intel("openvino").Core().read_model(folder / "traced.onnx")
    if quantized:
        nncf = _intel("nncf")
        with redirect_stdout(io.StringIO()):
            graph = nncf.quantize(graph, nncf.Dataset(calibration), model_type=nncf.ModelType.TRANSFORMER)
    _intel("openvino").save_model(graph, folder / f"openvino-{quantized}.xml", compress_to_fp16=False)


def _open_openvino(quantized: bool, folder: Path, threads: int, singly: bool) -> Runs:
    hints = {"PERFORMANCE_HINT": "LATENCY"} if singly else {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": threads}
    compiled = (
        _intel("openvino")
        .Core()
        .compile_model(folder / f"openvino-{quantized}.xml", "CPU", hints | {"INFERENCE_NUM_THREADS": threads})
    )
    if singly:
        request = compiled.create_infer_request()
        return lambda batches: [request.infer(batch)[0] for batch in batches]
    queue = _intel("openvino").AsyncInferQueue(compiled)
    outputs: dict[int, np.ndarray] = {}
    queue.set_callback(lambda request, at: outputs.update({at: request.get_output_tensor(0).data.copy()}))

    def run(batches: list[Batch]) -> list[np.ndarray]:
        for at, batch in enumerate(batches):
            queue.start_async(batch, at)
        queue.wait_all()
        return [outputs[at] for at in range(len(batches))]

    return run


def _save_ctranslate2(model: PreTrainedModel, folder: Path, calibration: list[Batch]) -> None:
    """It runs the body in int8. The head is a few small matmuls in NumPy."""
    import_module("ctranslate2.converters").TransformersConverter(str(folder / "dense")).convert(
        str(folder / "ctranslate2"), quantization="int8"
    )
    steps = ARCHITECTURES[model.config.model_type].classifier
    layers = [model.get_submodule(step).state_dict() for step in steps if not step[0].isupper()]
    arrays = [layer[role].numpy() for layer in layers for role in ("weight", "bias")]
    np.savez(folder / "head.npz", *arrays, "Tanh" in steps)


def _open_ctranslate2(folder: Path, threads: int, singly: bool) -> Runs:
    shares = {"intra_threads": threads} if singly else {"inter_threads": threads, "intra_threads": 1}
    encoder = import_module("ctranslate2").Encoder(str(folder / "ctranslate2"), compute_type="int8", **shares)
    first, first_bias, last, last_bias, tanh = np.load(folder / "head.npz").values()

    def logits(batch: Batch) -> np.ndarray:
        lengths = batch["attention_mask"].sum(1)
        ids, *types = (
            [row[:length].tolist() for row, length in zip(batch[name], lengths, strict=True)]
            for name in ("input_ids", "token_type_ids")
            if name in batch
        )
        states = np.asarray(encoder.forward_batch(ids, token_type_ids=types[0] if types else None).last_hidden_state)
        pooled = np.einsum("ri,oi->ro", states[:, 0], first) + first_bias  # BLAS would start threads of its own.
        return np.einsum("ri,oi->ro", np.tanh(pooled) if tanh else pooled.clip(0), last) + last_bias

    spread: Any = map if singly else ThreadPoolExecutor(threads).map
    return lambda batches: list(spread(logits, batches))


@dataclass(frozen=True)
class Runtime:
    "It needs these `packages`, and takes these `architectures`; all, if none is named."

    save: Callable[[PreTrainedModel, Path, list[Batch]], None]
    open: Callable[[Path, int, bool], Runs]
    packages: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()

    def takes(self, model: PreTrainedModel) -> bool:
        if self.architectures and model.config.model_type not in self.architectures:
            return False
        return all(find_spec(package) for package in self.packages)


RUNTIMES = {
    "ONNX Runtime, fused and dynamic": Runtime(_save_onnxruntime, _open_onnxruntime),
    "OpenVINO": Runtime(partial(_save_openvino, False), partial(_open_openvino, False), ("openvino",)),
    "OpenVINO int8": Runtime(partial(_save_openvino, True), partial(_open_openvino, True), ("openvino", "nncf")),
    "CTranslate2 int8": Runtime(
        _save_ctranslate2, _open_ctranslate2, ("ctranslate2",), ("bert", "distilbert", "roberta", "xlm-roberta")
    ),
}


def _batcher(folder: Path) -> Callable[[list], tuple[list[Batch], np.ndarray]]:
    return partial(
        _batches, Tokenizer.from_file(str(folder / "tokenizer.json")), names=read_json(folder / "inputs.json")
    )


def save_runtimes(
    model: PreTrainedModel, folder: Path, calibration: list, wanted: Iterable[str] = RUNTIMES
) -> list[str]:
    "After `save_traced`. Returns the names of those `wanted` that take `model`."
    names = [name for name in wanted if RUNTIMES[name].takes(model)]
    batcher = _batcher(folder)
    batches = [batcher([row])[0][0] for row in calibration]
    for name in names:
        RUNTIMES[name].save(model, folder, batches)
    return names


def open_runtime(name: str, folder: Path, threads: int, singly: bool) -> Callable[[list], np.ndarray]:
    "From texts to logits."
    batcher, run = _batcher(folder), RUNTIMES[name].open(folder, threads, singly)

    def logits(inputs: list) -> np.ndarray:
        batches, order = batcher(inputs)
        return np.concatenate(run(batches))[order]

    return logits
