"""A student that passes the rows it is unsure of on to a slower variant."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import counting_steps, page, program

import qresearch as qr
from qresearch.serving.cascade import top_probability


@pytest.fixture(scope="module")
def given(dense, reviews):
    """A student that is too briefly trained to be always right. There are only 20 validation rows."""
    student = {"model": "static", "dimensions": "embedding_size=4", "max_steps": 2, "sparsity_curve": []}
    return {"task": reviews, "cascade": dense.path / "int8", "cascade_agreement": 0.9} | student


@pytest.fixture(scope="module")
def run(given, tmp_path_factory):
    program("cc")
    return qr.run(**given, quantize="native", out=tmp_path_factory.mktemp("runs") / "student")


@pytest.fixture(scope="module")
def texts(reviews):
    return pd.read_csv(reviews).text.tolist()


def test_each_row_has_the_outputs_of_one_model_and_the_result_says_how_many(run, dense, reviews, texts):
    cascade, fast = run.record.variants["cascade"], run.record.variants["native"]
    fast_logits = qr.load(run, "native").outputs(texts)
    passed_on = top_probability(fast_logits) <= cascade.cascade.threshold
    expected = np.where(passed_on[:, None], qr.load(dense, "int8").outputs(texts), fast_logits)
    model = pickle.loads(pickle.dumps(qr.load(run, "cascade")))
    np.testing.assert_allclose(model.outputs(texts), expected, atol=1e-5)
    assert 0 < passed_on.mean() < 1 and cascade.cascade.passed_on == pytest.approx(passed_on.mean(), abs=0.25)
    assert cascade.metrics["accuracy"] > fast.metrics["accuracy"] and fast.cascade is None
    assert qr.evaluate(run.path / "cascade", reviews).score == cascade.metrics["accuracy"]
    slow = dense.record.variants["int8"]
    assert cascade.bytes > fast.bytes + slow.bytes and cascade.ship_bytes > fast.ship_bytes + slow.ship_bytes
    assert f"passes {cascade.cascade.passed_on:.1%} of the rows" in page(run)
    with counting_steps() as steps:
        assert qr.run(**run.result["config"]) == run and not steps


def test_it_predicts_without_torch_also_when_exported(run, texts):
    script = """import json, sys
import qresearch as qr
sys.path.insert(0, "moved")
import predict
texts = json.load(sys.stdin)
print(json.dumps([qr.load("moved").predict(texts), predict.predict(texts)]))
assert "torch" not in sys.modules"""
    qr.export(run, "shipped", "cascade").rename("moved")
    expected = qr.load(run, "cascade").predict(texts)
    printed = subprocess.check_output([sys.executable, "-c", script], input=json.dumps(texts), text=True)
    assert json.loads(printed) == [expected, expected]
    assert "on to its slow model" in Path("moved/README.md").read_text()
    assert "onnxruntime" in Path("moved/requirements.txt").read_text()


def test_damage_to_either_model_is_named(run):
    shutil.copytree(run.path / "cascade", "copy")
    Path("copy/slow/model.onnx").write_bytes(b"not a graph")
    with pytest.raises(qr.InputError, match="damaged.*slow.model.onnx"):
        qr.load("copy")


def test_what_cannot_be_a_cascade_is_refused_before_training(given, run, dense, reviews):
    rows = pd.read_csv(reviews)
    refusals = [
        ({"cascade": dense.path}, "Name one such as .*int8"),
        ({"cascade": run.path / "cascade"}, "must be the folder of a variant"),
        ({"cascade": "nowhere"}, "There is no folder"),
        ({"quantize": []}, "the last variant of quantize"),
        ({"cascade_agreement": 0.99}, "validation rows support 0.9"),
        ({"task": rows.assign(label=rows.label.str[:3])}, "other classes"),
        ({"task": rows.assign(label=rows.index / 7)}, "it is for classification"),
    ]
    for changes, words in refusals:
        with counting_steps() as steps, pytest.raises(qr.InputError, match=words):
            qr.run(**given | changes)
        assert not steps
