"""Damage is noticed and mended, and nothing of the user's is deleted."""

import shutil
from pathlib import Path

import pytest
from conftest import ROOT
from helpers import TEXTS, counting_steps

import qresearch as qr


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
        flip_a_bit(folder / weights)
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
