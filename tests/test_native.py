"""The native engine computes what transformers does, on every vector path, and its variant is an ordinary one."""

import json
import pickle
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import torch
from helpers import spec_for

import qresearch as qr
from qresearch.backends.native import build
from qresearch.backends.native.build import open_runner
from qresearch.backends.native.encoder import ENCODERS, encoder_arrays
from qresearch.backends.native.file import file_bytes
from qresearch.config.errors import InputError
from qresearch.models.dense import DenseSettings, attach_dense, random_dense
from qresearch.models.heads import network_for
from qresearch.models.toys import toy_model, toy_texts
from qresearch.serving.native import FLAGS, LIBRARY_NAME
from qresearch.sparsity.masks import prunable

LENGTHS = [1, 5, 128, 17, 33, 100, 64, 2, 16, 32]  # On both sides of a vector, a tile and a group.
ODD_TEXTS = ["", " ", "good " * 400, "caf\u00e9 \ud800 \x00 good", "[SEP] bad"]


def pruned_toy(sparsity, *arguments, **config):
    """Its biases are not zero, so that a dead neuron's constant matters."""
    model = toy_model(*arguments, **config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += torch.randn(parameter.shape, generator=generator) / 5
    for layer in prunable(model).values():
        layer.weight *= 2 * (torch.rand(layer.weight.shape, generator=generator) >= sparsity)
    return model


def random_rows():
    generator = np.random.default_rng(0)
    ids = [generator.integers(1, 160, length).tolist() for length in LENGTHS]
    return ids, [generator.integers(0, 2, length).tolist() for length in LENGTHS]


def written(model, folder):
    (folder / "model.native").write_bytes(file_bytes(encoder_arrays(model, common_ids=np.arange(50))))
    return folder / "model.native"


def assert_agrees(model, folder):
    file, (ids, types) = written(model, folder), random_rows()
    if not getattr(model.config, "type_vocab_size", 0):
        types = None
    expected = network_for(model, packing=False).logits(ids, types)
    for path in {open_runner(file, 1).path, "portable"}:
        for actual, wanted in zip(open_runner(file, 1, path).logits(ids, types), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=0.01)


@pytest.mark.parametrize("architecture", ENCODERS)
@pytest.mark.parametrize(("head", "sparsity"), [("classifier", 0.9), ("tokens", 0), ("span", 0.98)])
def test_each_encoder_and_head_agrees_with_transformers(architecture, head, sparsity, tmp_path):
    assert_agrees(pruned_toy(sparsity, architecture, head=head), tmp_path)


@pytest.mark.parametrize(
    ("sparsity", "config"),
    [
        (1, {}),
        (0.8, {"intermediate_size": 1101, "hidden_act": "relu"}),
        (0, {"intermediate_size": 1101, "hidden_act": "silu"}),
        (0.5, {"hidden_size": 21, "num_attention_heads": 3, "hidden_act": "gelu_new", "num_labels": 1}),
    ],
)
def test_odd_sizes_and_other_activations(sparsity, config, tmp_path):
    assert_agrees(pruned_toy(sparsity, **config), tmp_path)


@pytest.mark.parametrize("mode", ["mean", "max", "cls", "lasttoken"])
def test_an_embedder_pools_and_applies_its_dense_layers(mode, tmp_path):
    model = pruned_toy(0.7, head="embedder", sentence_pooling={"mode": mode, "normalize": mode != "max"})
    layers = [DenseSettings(32, 40), DenseSettings(40, 40, False, "Sigmoid", use_residual=True, normalize=True)]
    model.config.sentence_dense = list(map(asdict, layers))
    attach_dense(model, [random_dense(settings) for settings in layers])
    assert_agrees(model, tmp_path)


def test_huge_weights_cannot_overflow_a_sum(tmp_path):
    model = pruned_toy(0, intermediate_size=400)
    layer = model.bert.encoder.layer[0]
    layer.intermediate.dense.bias += 50
    layer.output.dense.weight[0] = 30
    assert_agrees(model, tmp_path)


def test_an_answer_depends_on_neither_its_batch_nor_the_threads(tmp_path):
    file, (ids, types) = written(pruned_toy(0.9), tmp_path), random_rows()
    runner = pickle.loads(pickle.dumps(open_runner(file, 3)))
    alone = np.concatenate([runner.logits([row], [kinds]) for row, kinds in zip(ids, types, strict=True)])
    with ThreadPoolExecutor(4) as pool:
        for together in pool.map(lambda _: runner.logits(ids * 9, types * 9), range(8)):
            np.testing.assert_array_equal(together, np.tile(alone, (9, 1)))


@pytest.mark.parametrize(
    ("ids", "types", "message"),
    [([], [], "no token"), ([1] * 131, [0] * 131, "positions"), ([-1], [0], "vocabulary"), ([1], [2], "type")],
)
def test_ids_that_the_model_lacks_are_an_error(ids, types, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_runner(written(pruned_toy(0.9), tmp_path), 1).logits([ids], [types])


@pytest.fixture(scope="module")
def sparse(quick, tmp_path_factory):
    more = {"epochs": 6, "sparsity": 0.6, "pruning": "gradual", "trim_vocabulary": True, "quantize": ["native"]}
    return qr.run(**quick | more, out=tmp_path_factory.mktemp("runs") / "sparse")


def test_the_variant_is_counted_and_scored(sparse):
    native, source = (sparse.result["variants"][name] for name in ("native", "trimmed"))
    assert native["path"].startswith("native") and native["bytes"] < source["bytes"] / 2
    assert native["parameters"] == source["parameters"] and native["sparsity"] == pytest.approx(0.6, abs=0.02)
    assert native["metrics"]["accuracy"] == source["metrics"]["accuracy"]


def test_empty_overlong_and_invalid_texts_get_the_answers_of_the_source(dense):
    texts = [*toy_texts(20), *ODD_TEXTS]
    expected = qr.load(dense).outputs(texts)
    np.testing.assert_allclose(qr.quantize(dense, "native").outputs(texts), expected, atol=0.1 * np.abs(expected).max())


@pytest.mark.parametrize("job", ["multilabel", "tagging", "embedding", "rerank"])
def test_other_kinds_of_task(job, jobs):
    run = qr.run(**jobs[job] | {"epochs": 1, "quantize": ["native"]})
    scores = [run.record.variants[name].metrics[run.record.main_metric.name] for name in ("native", "dense")]
    assert scores[0] == pytest.approx(scores[1], abs=0.06)
    assert len(qr.load(run, "native").predict([("was", "good")] if job == "rerank" else ["the good"])) == 1


def test_an_exported_folder_runs_alone_and_says_how_to_build_elsewhere(sparse, tmp_path):
    folder = qr.export(sparse, tmp_path / "shipped", "native")
    blocked = "import sys; sys.modules.update(dict.fromkeys(['qresearch', 'torch', 'onnxruntime'])); "
    program = [
        sys.executable,
        "-c",
        blocked + "import json, predict; print(json.dumps(predict.predict(['good', 'bad'])))",
    ]
    answered = subprocess.run(program, cwd=folder, capture_output=True, text=True)
    assert json.loads(answered.stdout) == qr.load(sparse, "native").predict(["good", "bad"])
    assert "onnx" not in (folder / "requirements.txt").read_text()

    (folder / "engine" / LIBRARY_NAME).unlink()
    refused = subprocess.run(program, cwd=folder, capture_output=True, text=True)
    assert f"cc {shlex.join(FLAGS)} -o engine/{LIBRARY_NAME} engine/*.c" in refused.stderr
    (folder / "engine" / LIBRARY_NAME).write_text("qr.load must not open a library that came with a model.")
    assert qr.load(folder).predict(["good", "bad"]) == json.loads(answered.stdout)


def test_a_model_that_the_engine_lacks_is_rejected_before_training(quick, toys, tmp_path):
    with pytest.raises(InputError, match="the engine runs 'bert', .* and this is a gpt2. Use int8"):
        qr.run(**quick | {"model": toys("gpt2"), "quantize": ["native"]}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "compiler", lambda: None)
    monkeypatch.setattr(build, "user_cache_path", lambda name: tmp_path)
    build.built_library.cache_clear()


def test_without_a_compiler_the_error_gives_the_install_command(quick, sparse, no_compiler):
    with pytest.raises(InputError, match="^The native engine needs a C compiler"):
        qr.load(sparse, "native")
    with pytest.raises(InputError, match="pip install ziglang"):
        qr.run(**quick | {"quantize": ["native"]})


def automatic(quick, **more):
    return spec_for(**quick | {"quantize": ["auto"]} | more).config.quantize


def test_auto_adds_it_for_a_sparse_or_static_model(quick, sparse, toys):
    pruned = {"sparsity": 0.9, "pruning": "gradual"}
    by_layer = pruned | {"sparsity": [0.6, 0.8]}
    for more in (pruned, by_layer, {"model": "static"}, {"model": sparse.path / "sparse", "method": "none"}):
        assert automatic(quick, **more) == ("int8", "native")
    for more in ({}, pruned | {"sparsity": 0.3}, pruned | {"model": toys("gpt2")}):
        assert automatic(quick, **more) == ("int8",)


def test_without_a_compiler_auto_says_that_it_left_it_out(quick, no_compiler, caplog):
    assert automatic(quick, sparsity=0.9, pruning="gradual") == ("int8",)
    assert "leaves out native" in caplog.text and "pip install ziglang" in caplog.text
