import gc
import os
import random
import tempfile
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = _CACHE.name
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Toy models gain nothing from threads.

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import pytest  # noqa: E402
from helpers import write_lines  # noqa: E402
from hypothesis import settings  # noqa: E402

import qresearch as qr  # noqa: E402
from qresearch.config import registry  # noqa: E402
from qresearch.models.toys import save_toy  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
ROOT = Path(__file__).parents[1]
REAL_DATA = os.environ.get("QRESEARCH_DATA")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Each test works in an empty folder, away from the project's settings.ini."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def no_data_folder():
    """A test gets the real data only by asking for `real_data`."""
    with patch.dict(os.environ):
        os.environ.pop("QRESEARCH_DATA", None)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_measures():
    """No test looks at a speed or an interval's last digit. Nor need the collector walk the libraries each run."""
    import_module("qresearch.runs.experiment")
    gc.freeze()
    with (
        patch.multiple("qresearch.runs.scoring", PASSES=1, LONE_ROWS=3),
        patch("qresearch.objectives.metrics.RESAMPLES", 100),
    ):
        yield


def pytest_addoption(parser):
    parser.addoption("--device", help="a real accelerator for tests/test_devices.py, in place of its stand-in")


def pytest_collection_modifyitems(items):
    """The files that start other processes go first, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_notebooks", "test_scale"))


@pytest.fixture
def registries():
    """What a test registers is forgotten after it, or when it calls this."""
    before = [(table, dict(table)) for table in registry._TABLES.values()]

    def forget():
        for table, entries in before:
            table.clear()
            table.update(entries)
            table.code.clear()

    yield forget
    forget()


@pytest.fixture(scope="session")
def real_data():
    if REAL_DATA is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("QRESEARCH_DATA is not set")
    return (ROOT / REAL_DATA).resolve()


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """The folder of a toy model, by its family and config."""
    made = {}

    def toy(family="bert", **overrides):
        key = repr((family, overrides))
        if key not in made:
            made[key] = save_toy(tmp_path_factory.mktemp(family), family, **overrides)
        return made[key]

    return toy


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    """A task that a toy learns in a few steps: 200 texts of uneven length that say good or bad."""
    chance, rows = random.Random(0), []
    for index in range(200):
        word = ("bad", "good")[index % 2]
        filler = " ".join(chance.choices(["the", "was"], k=chance.randint(0, 8)))
        rows.append({"text": f"{index} {filler} {word} {word}", "label": {"bad": "negative", "good": "positive"}[word]})
    path = tmp_path_factory.mktemp("data") / "reviews.csv"
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def plain():
    """Parameters for a toy's run with nothing after its training."""
    return {"batch_size": 16, "lr": 3e-3, "precision": "fp32", "quantize": [], "sparsity_curve": []}


@pytest.fixture(scope="session")
def quick(toys, reviews, plain):
    """Parameters for a run of 30 steps, 10 to an epoch."""
    return {"task": reviews, "model": toys(), "epochs": 3} | plain


@pytest.fixture(scope="session")
def dense(quick, tmp_path_factory):
    """A finished run with every quantized variant."""
    more = {"epochs": 6, "quantize": ["bnb8", "nf4", "fp4", "int8", "int4"], "sparsity_curve": [0.5, 0.95]}
    return qr.run(**quick | more, out=tmp_path_factory.mktemp("runs") / "dense")


@pytest.fixture(scope="session")
def ring(tmp_path_factory, toys, plain):
    """Twenty entities, each linked to those one, two and three places on; the vectors say so, with noise."""
    folder, generator = tmp_path_factory.mktemp("ring"), np.random.default_rng(0)
    triples = generator.permutation(
        [f"{at}\t{'abc'[step - 1]}\t{at + step}\n" for step in (1, 2, 3) for at in range(20 - step)]
    )
    for name, rows in zip(("train", "dev", "test"), np.split(triples, [24, 44]), strict=True):
        (folder / f"{name}.tsv").write_text("".join(rows))
    (folder / "entities.txt").write_text("".join(f"{number}\n" for number in range(20)))
    vectors = tmp_path_factory.mktemp("vectors") / "ring.npz"
    entities = np.arange(20)[:, None] + generator.normal(size=(20, 4)) / 2
    np.savez(vectors, entities=entities / 10, relations=np.arange(1, 4)[:, None] * np.ones(4) / 10)
    more = {"graph_embeddings": vectors, "candidates": 4, "max_steps": 6, "method": "qlora"}
    return {"task": folder, "model": toys("llama", head="causal")} | plain | more


@pytest.fixture(scope="session")
def jobs(tmp_path_factory, toys, plain):
    """Parameters for a toy's run, by its objective: multilabel, tagging, embedding and rerank."""
    chance, folder, letters = random.Random(0), tmp_path_factory.mktemp("jobs"), "abcdefgh"

    def words(most=6):
        return chance.choices(["the", "was", "good", "bad"], k=chance.randint(1, most))

    def tagged(tokens):
        return {"tokens": tokens, "tags": [{"good": "S-UP", "bad": "S-DOWN"}.get(word, "O") for word in tokens]}

    rows = {
        "multilabel": [
            {"text": f"{at} {' '.join(found)}", "labels": sorted({"good", "bad"} & {*found})}
            for at, found in enumerate(words(4) for _ in range(240))
        ],
        "tagging": [tagged([str(at), *words(20)]) for at in range(160)],
        "embedding": [
            {"query": f"{letters[at % 8]} {at}", "positive": f"{letters[at % 8]} {letters[at % 8]} good"}
            for at in range(200)
        ],
        "rerank": [
            {"query": f"was {at}", "passage": f"{mood} {mood} {place}", "relevance": int(mood == "good")}
            for at in range(100)
            for place, mood in enumerate(chance.sample(["good", "bad", "the"], 3))
        ],
    }
    more = {"model": toys(), "epochs": 4, "max_length": 16}
    return {name: plain | more | {"task": write_lines(folder / f"{name}.jsonl", found)} for name, found in rows.items()}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, plain):
    chance, path = random.Random(0), tmp_path_factory.mktemp("data") / "corpus.txt"
    path.write_text("".join(f"the {word} was {word}\n" for word in chance.choices(["good", "bad"], k=600)))
    return {"task": path, "max_length": 32, "max_steps": 40} | plain


@pytest.fixture(scope="session")
def questions(tmp_path_factory, toys, plain):
    """The answer is the word good, which a third of the contexts lack. Long contexts take several windows."""
    chance, rows = random.Random(0), []
    for index in range(240):
        words = [str(index), *chance.choices(["the", "was"], k=chance.randint(2, 30))]
        if answer := "good" * bool(index % 3):
            words.insert(chance.randint(0, len(words)), answer)
        rows.append({"title": f"t{index // 6}", "question": "was", "context": " ".join(words), "answer": answer})
    task = write_lines(tmp_path_factory.mktemp("data") / "questions.jsonl", rows)
    return {"task": task, "model": toys(), "epochs": 4, "max_length": 24} | plain
