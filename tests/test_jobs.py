"""What multilabel, tagging, embedding and rerank all promise."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_weights, interrupted_after, page, slow_after
from transformers import T5Config, T5Model

import qresearch as qr
from qresearch.models.toys import toy_tokenizer
from qresearch.studies.shrink.candidates import candidates_for

pytestmark = pytest.mark.slow

INPUTS = {
    "multilabel": ["7 good the bad", "3 the"],
    "tagging": ["7 the good was bad", "the"],
    "embedding": ["a 3", "good"],
    "rerank": [("was 3", "good good 1"), ("was 3", "bad bad 0")],
}
REFERENCES = {
    "multilabel": ["majority", "tfidf", "frozen"],
    "tagging": ["lookup"],
    "embedding": ["bm25"],
    "rerank": ["bm25", "frozen"],
}


def score(run, variant=None):
    return run.result["variants"][variant or run.result["main"]]["metrics"][run.result["metric"]]


def assert_alike(found, expected, objective):
    if objective in ("embedding", "rerank"):
        np.testing.assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())
    else:
        assert found == expected


@pytest.fixture(scope="module", params=INPUTS)
def run(request, jobs, tmp_path_factory):
    more = {
        "epochs": 8,
        "quantize": "int8,int4",
        "sparsity_curve": [0.5],
        "out": tmp_path_factory.mktemp("job") / "run",
    }
    return qr.run(**jobs[request.param] | more)


def test_it_is_recognised_learnt_rounded_and_reported(run, jobs):
    result, objective = run.result, run.result["data"]["objective"]
    assert Path(result["config"]["task"]).stem == objective and not result["failed"]
    assert min(score(run), score(run, "int8"), score(run, "int4") + 0.1) > 0.9
    assert list(result["references"]) == REFERENCES[objective] and result["variants"]["int8"]["difference"]["interval"]
    assert "int4 has" in page(run) and {"row", "text", "label", "prediction"} <= set(run.errors("int4"))
    assert qr.evaluate(run, result["config"]["task"]).score == pytest.approx(score(run))
    again = qr.run(**jobs[objective] | {"model": run, "method": "none"})
    assert score(again) == pytest.approx(score(run))


def test_every_door_gives_the_same_answers(run):
    inputs = INPUTS[objective := run.result["data"]["objective"]]
    expected = qr.load(run).predict(inputs)
    for model in (
        qr.load(run, "int8"),
        qr.load(qr.export(run, "moved")),
        qr.quantize(run, "int8", calibration=inputs * 8, out="small"),
    ):
        assert_alike(model.predict(inputs), expected, objective)
        assert model.predict([]) == []
    lines = [row if isinstance(row, str) else "\t".join(row) for row in inputs]
    printed = subprocess.run(
        [sys.executable, run.path / "int8/predict.py", *lines], capture_output=True, check=True
    ).stdout
    assert_alike([json.loads(line)["prediction"] for line in printed.splitlines()], expected, objective)
    pd.DataFrame(inputs, columns=["query", "passage"] if objective == "rerank" else ["text"]).to_csv(
        "new.csv", index=False
    )
    for out in ("out.csv", "out.jsonl", "out.parquet", "out.xlsx"):
        assert_alike(qr.predict_file(run, "new.csv", out).prediction.tolist(), expected, objective)
    assert_alike(pd.read_json("out.jsonl", lines=True).prediction.tolist(), expected, objective)


RECIPES = {
    "qlora, then wanda": {"method": "qlora", "sparsity": 0.3, "pruning": "wanda", "quantize": "nf4"},
    "a structured student": {
        "sparsity": 0.5,
        "pattern": "structured",
        "trim_vocabulary": True,
        "quantize": "int8",
        "teacher": True,
    },
    "lora, gradual": {"method": "lora", "sparsity": 0.5, "pruning": "gradual", "baseline": False, "merge": False},
    "the recipe": {"sparsity": 0.5},
    "sparsegpt, then QAT": {
        "sparsity": 0.5,
        "pruning": "sparsegpt",
        "quantize": "int4",
        "qat_steps": 2,
        "keep_sensitive": 1,
    },
}


@pytest.mark.parametrize("recipe", slow_after(1, RECIPES))
def test_it_takes_every_method(run, jobs, recipe):
    given = jobs[run.result["data"]["objective"]] | {"model": run, "max_steps": 6, "lr": 1e-3} | RECIPES[recipe]
    made = qr.run(**given | ({"teacher": [run], "baseline": run.path} if "teacher" in given else {}))
    assert (
        not made.result["failed"]
        and score(made) > 0.5
        and "sparse" in page(made) + "sparse" * (not given.get("merge", True))
    )


@pytest.mark.parametrize("objective", INPUTS)
def test_it_resumes_takes_rows_from_memory_and_shrinks(jobs, objective):
    given = jobs[objective] | {"task": pd.read_json(jobs[objective]["task"], lines=True), "epochs": 2}
    with interrupted_after(14):
        qr.run(**given, out="broken")
    assert_same_weights(resumed := qr.run(**given, out="broken"), qr.run(**given))
    assert qr.run(**resumed.result["config"]).path == resumed.path
    kept = {name: value for name, value in jobs[objective].items() if name not in ("quantize", "sparsity_curve")}
    names = ("quantized", "static 32", "sparse 80%")
    with patch(
        "qresearch.studies.shrink.candidates_for",
        lambda *given: [candidate for candidate in candidates_for(*given) if candidate.name in names],
    ):
        found = qr.shrink(**kept | {"max_steps": 20}, max_bytes=1e9)
    assert {attempt.outcome for attempt in found.record.tried} == {"tried"}
    assert list(found.table.variant[found.table.candidate == "sparse 80%"]) == ["native"]
    assert found.best.bytes < found.baseline.bytes
    assert len(qr.load(found.best.path, found.best.variant).predict(INPUTS[objective])) == 2


@pytest.mark.parametrize(
    ("objective", "family"), [("tagging", "mpnet"), ("embedding", "mpnet"), ("tagging", "gpt2"), ("embedding", "llama")]
)
def test_other_architectures_get_int8(jobs, toys, objective, family):
    run = qr.run(**jobs[objective] | {"model": toys(family), "max_steps": 2, "quantize": "int8"})
    assert not run.result["failed"] and score(run, "int8") == pytest.approx(score(run), abs=0.1)


@pytest.mark.parametrize("objective", INPUTS)
def test_an_encoder_decoder_is_refused(jobs, objective):
    T5Model(T5Config(vocab_size=160, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)).save_pretrained("t5")
    toy_tokenizer().save_pretrained("t5")
    with pytest.raises(qr.InputError, match="encoder-decoder.*out of scope"):
        qr.run(**jobs[objective] | {"model": "t5"})
    assert not Path("runs").exists()


def test_the_named_tasks(real_data):
    sizes = {
        "goemotions": (28, [43410, 5426, 5427]),
        "conll2003": (9, [14041, 3250, 3453]),
        "ud_ewt": (17, [1952, 2023]),
        "scifact": (0, [805, 300]),
        "wikiqa": (0, [8672, 1130, 2351]),
    }
    for name, expected in sizes.items():
        task = qr.load_task(name, real_data)
        assert (len(task.labels), [len(split) for split in task.splits.values()]) == expected
