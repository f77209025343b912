"""The engine's C, built in other ways: fuzzed under the sanitizers, with NEON under QEMU, and as WebAssembly."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import AWKWARD, program

from qresearch.backends.native.backend import FAMILIES
from qresearch.backends.native.build import SOURCE, open_runner
from qresearch.backends.native.file import file_bytes
from qresearch.backends.native.tokenizer import tokenizer_arrays
from qresearch.models.own_tokenizer import train_bpe
from qresearch.models.static import StaticConfig, StaticForSequenceClassification
from qresearch.models.static_embedding import StaticEmbeddingConfig, StaticEmbeddingModel
from qresearch.models.toys import toy_model, toy_texts, toy_tokenizer
from qresearch.sparsity.masks import prunable

SOURCES = [f"-I{SOURCE}", Path(__file__).with_name("engine_driver.c"), *sorted(SOURCE.glob("*.c"))]
TEXTS = [*(text[:300] for text in AWKWARD), *(text.encode() for text in toy_texts(10))]
WASI = """
const wasi = new (require("node:wasi").WASI)({version: "preview1", args: ["driver"], returnOnExit: false});
WebAssembly.instantiate(require("node:fs").readFileSync("driver"), {wasi_snapshot_preview1: wasi.wasiImport})
  .then(({instance}) => wasi.start(instance));
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Of each network, and between them of both tokenizers."""
    torch.manual_seed(0)
    sparse = toy_model().requires_grad_(False)
    for layer in prunable(sparse).values():
        layer.weight *= torch.rand_like(layer.weight) < 0.2
    sizes = {"vocab_size": 160, "embedding_size": 9, "hidden_size": 19, "initializer_range": 0.3}
    convolution = StaticForSequenceClassification(StaticConfig(num_hidden_layers=1, **sizes))
    lstm = StaticForSequenceClassification(StaticConfig(recurrent=True, type_vocab_size=2, **sizes))
    embedder = StaticEmbeddingModel(StaticEmbeddingConfig(vocab_size=160, hidden_size=19))
    embedder.config.sentence_pooling = {"mode": "mean", "normalize": True}
    wordpiece, bpe = tokenizer_arrays(toy_tokenizer()), tokenizer_arrays(train_bpe(toy_texts(200), 150))
    models = [
        (toy_model(), wordpiece),
        (sparse, wordpiece),
        (toy_model("embbert"), bpe),
        (convolution, bpe),
        (lstm, wordpiece),
        (embedder, bpe),
    ]
    folder = tmp_path_factory.mktemp("models")
    for index, (model, tokenizer) in enumerate(models):
        arrays = FAMILIES[model.config.model_type].arrays(model.eval(), None)
        (folder / f"{index}-{model.config.model_type}").write_bytes(file_bytes(arrays | tokenizer))
    return sorted(folder.iterdir())


def printed(command, file):
    Path("input").write_bytes(b"".join(b"%d:%s" % (len(part), part) for part in (file.read_bytes(), *TEXTS)))
    with open("input") as given:
        done = subprocess.run(command, stdin=given, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, f"{file.name}: {done.stderr}"
    return np.array([line.split() for line in done.stdout.splitlines()], float)


def test_no_damaged_file_or_text_upsets_the_sanitizers(files):
    """`FUZZ_ROUNDS=100000 FUZZ_SEED=1` makes a long run of it."""
    rounds = int(os.environ.get("FUZZ_ROUNDS", 300))
    flags = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run([program("cc"), *flags, *SOURCES, "-o", "driver"], check=True)
    for file in files:
        opened = printed(["./driver", str(rounds), os.environ.get("FUZZ_SEED", "0")], file).item()
        assert 0.02 * rounds < opened < 0.9 * rounds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "runner"),
    [
        (["aarch64-linux-musl"], ["qemu-aarch64", "driver"]),
        (["wasm32-wasi", "-msimd128"], ["node", "--experimental-wasi-unstable-preview1", "-e", WASI]),
    ],
    ids=["neon", "webassembly"],
)
def test_another_machine_gives_the_same_outputs(files, target, runner):
    program(runner[0])
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", "-O2", "-target", *target, *SOURCES, "-o", "driver"], check=True
    )
    about = {"max_length": 24, "windows": {"length": 24, "pooling": "best"}}
    for file in files:
        expected = open_runner(file, 1).text_outputs([text.decode(errors="replace") for text in TEXTS], about)
        np.testing.assert_allclose(printed(runner, file), expected, atol=1e-3 * np.abs(expected).max())
        assert np.ptp(expected[:, 0]) > 0.01 * np.abs(expected).max()
