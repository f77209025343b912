"""Damage is noticed and mended, and nothing of the user's is deleted."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT
from helpers import TEXTS, counting_steps, write_lines

import qresearch as qr

pytestmark = pytest.mark.slow


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-len(content) // 8] ^= 0x40
    file.write_bytes(content)


def plant(*names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    return names


@pytest.mark.parametrize("variant, weights", [("int8", "model.onnx"), ("dense", "model.safetensors")])
def test_a_flipped_bit_is_refused_and_the_same_call_mends_it(quick, variant, weights):
    call = quick | {"quantize": "int8", "max_steps": 3, "out": "run"}
    expected = qr.load(qr.run(**call), variant).outputs(TEXTS)
    exported = qr.export("run", "exported", variant)
    (mine,) = plant(f"run/{variant}/notes.txt")
    for folder in (exported, Path("run", variant)):
        flip_a_bit(next(folder.rglob(weights)))
        for use in (qr.load, lambda folder: qr.export(folder, "again")):
            with pytest.raises(qr.InputError, match=f"{weights} is damaged"):
                use(folder)
    with counting_steps() as steps:
        qr.run(**call)
    assert bool(steps) == (variant == "dense") and Path(mine).read_text() == mine
    assert (qr.load("run", variant).outputs(TEXTS) == expected).all()


@pytest.mark.parametrize("stored", [False, True])
def test_overwriting_keeps_the_users_files(quick, stored):
    if stored:
        shutil.copytree(ROOT / "tests/stored/format-1/run", "run")
    else:
        qr.run(**quick, max_steps=2, sparsity=0.5, pruning="magnitude", out="run")
    places = ("predictions/mine.jsonl", "dense/notes.txt", "dense/charts/a.svg", "sparse/x.json", "checkpoints/mine.pt")
    mine = plant(*(f"run/{place}" for place in places))
    for overwrite in (True, True, False):
        run = qr.run(**quick, max_steps=3, out="run", overwrite=overwrite)
        assert [Path(name).read_text() for name in mine] == list(mine)
    assert [file.name for file in Path("run/sparse").iterdir()] == ["x.json"]
    assert not Path("run/predictions/sparse.jsonl").exists() and not Path("run/int8").exists()
    assert len(qr.load(run).predict(TEXTS)) == len(TEXTS)


def tickets(*classes, rows=60):
    words = {"billing": "good", "bug": "bad", "delivery": "the", "refund": "was"}
    return pd.DataFrame(
        [{"text": f"{words[name]} {at} {words[name]}", "label": name} for name in classes for at in range(rows)]
    )


@pytest.mark.parametrize("more", [{}, {"method": "lora"}, {"method": "qlora"}, {"objective": "multilabel"}])
def test_training_further_keeps_a_class_that_the_new_data_lacks(quick, more):
    call = quick | {"epochs": 8, "objective": more.get("objective")}
    first = qr.run(**call | {"task": tickets("billing", "bug", "delivery")}, out="first")
    month = {"task": tickets("billing", "bug", "refund"), "model": first.path, "lr": 3e-4, "epochs": 2}
    second = qr.run(**call | month | more | {"quantize": "int8"}, out="second")
    texts, expected = ["good 7 good", "bad 7 bad", "the 7 the", "was 7 was"], ["billing", "bug", "delivery", "refund"]
    for variant in second.result["variants"]:
        tops = qr.load(second, variant).predict_details(texts, top_k=1)
        assert [row["top"][0][0] for row in tops] == expected, variant
    notes = " ".join(second.result["notes"])
    assert "no row of 'delivery'" in notes and "'refund' are new" in notes and second.report().save().exists()


def test_training_a_tagger_further_keeps_its_tags(jobs):
    first = qr.run(**jobs["tagging"], out="first")
    rows = [{"tokens": [str(at), "the", "good"], "tags": ["O", "O", "B-UP"]} for at in range(60)]
    month = {"task": write_lines("month.jsonl", rows), "model": first.path, "lr": 1e-4, "epochs": 1}
    second = qr.run(**jobs["tagging"] | month, out="second")
    assert qr.load(second).predict([["7", "bad", "good"]]) == [["O", "B-DOWN", "B-UP"]]


def test_another_task_gets_a_head_of_its_own(dense, quick):
    run = qr.run(**quick | {"task": tickets("billing", "bug"), "model": dense.path, "max_steps": 1})
    assert qr.load(run).labels == ["billing", "bug"]
