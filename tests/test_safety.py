"""A model is data, a user's text is text, and a secret stays out of what is shared."""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from forks import processes
from helpers import interrupted_after, spec_for

import qresearch as qr
from qresearch.backends.quantizers import QUANTIZERS, Quantizer
from qresearch.config.checksums import seal
from reports.tools.peers import stock_model


class Trap:
    """Unpickling it makes a file."""

    def __reduce__(self):
        return Path.touch, (Path("sprung").resolve(),)


def test_pickled_weights_are_not_executed(quick):
    shutil.copytree(quick["model"], "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"weight": Trap()}, "model/pytorch_model.bin")
    with pytest.raises(qr.InputError, match="Cannot load the weights"):
        qr.run(**quick | {"model": "model"})
    assert not Path("sprung").exists()
    torch.load("model/pytorch_model.bin", weights_only=False)
    assert Path("sprung").exists(), "the trap works"


def test_a_checkpoint_from_someone_else_is_not_executed(quick):
    with interrupted_after(15):
        qr.run(**quick, out="run")
    torch.save(Trap(), "run/checkpoints/step-10/optimizer.pt")
    seal(Path("run/checkpoints/step-10"))
    with pytest.raises(qr.InputError, match="Weights only load failed"):
        qr.run(**quick, out="run")
    assert not Path("sprung").exists()


def test_a_models_own_code_runs_only_when_allowed_and_a_stored_run_cannot_allow_it(dense):
    shutil.copytree(dense.path, "run")
    Path("run/dense/own.py").write_text(
        "import pathlib, transformers\npathlib.Path('sprung').touch()\n"
        "class Own(transformers.BertConfig):\n    model_type = 'own'\n"
    )
    config = json.loads(Path("run/dense/config.json").read_text())
    Path("run/dense/config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    )
    Path("run/result.json").write_text(
        json.dumps(dense.result | {"config": dense.result["config"] | {"trust_remote_code": True}})
    )
    with pytest.raises(qr.InputError, match="trust_remote_code=True if you trust it"):
        qr.load("run")
    with pytest.raises(qr.InputError, match="trust_remote_code=True if you trust it"):
        qr.outliers("run")
    assert not Path("sprung").exists()


def with_config(model, **more):
    shutil.copytree(model, "model")
    Path("model/config.json").write_text(json.dumps(json.loads(Path(model, "config.json").read_text()) | more))
    return "model"


@pytest.mark.parametrize("attention", ["flash_attention_2", "someone/kernel"])
def test_a_models_config_cannot_have_a_kernel_fetched(quick, attention):
    model = with_config(quick["model"], attn_implementation=attention)
    with patch("transformers.integrations.hub_kernels.get_kernel", side_effect=SystemExit("fetched a kernel")):
        run = qr.run(**quick | {"model": model, "max_steps": 1}, packing=False)
        peer = stock_model(spec_for(quick["task"], model=model))
    assert qr.load(run).model.config._attn_implementation == peer.config._attn_implementation == "sdpa"


def test_a_foreign_quantizer_needs_trust(dense):
    with pytest.raises(qr.InputError, match="quantized by 'eetq'.*trust_remote_code=True"):
        qr.load(with_config(dense.path / "dense", quantization_config={"quant_method": "eetq"}))


def note_fetches(function, parameters):
    """On any CPU, bitsandbytes' import asks for a kernel as it does on those with AVX512-BF16."""

    def find_spec(name, *_):
        if name == "bitsandbytes.backends.cpu.ops":
            Path("imported").touch()
            kernels.get_kernel("kernels-community/quantization-bitsandbytes")

    kernels = import_module("kernels")
    kernels.get_kernel = lambda *_, **__: Path("fetched").touch()
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
    getattr(qr, function)(**parameters)


@pytest.mark.slow
def test_bitsandbytes_fetches_no_kernel_whichever_way_it_is_first_needed(quick, dense):
    step = quick | {"max_steps": 1, "limit": 16}
    for function, parameters in [
        ("run", step | {"method": "lora", "out": "lora"}),
        ("run", step | {"optimizer": "adamw_8bit"}),
        ("load", {"path": "lora", "variant": "adapter"}),
        ("load", {"path": dense.path, "variant": "nf4"}),
    ]:
        (process := processes().Process(target=note_fetches, args=(function, parameters))).start()
        process.join()
        assert process.exitcode == 0 and Path("imported").exists() and not Path("fetched").exists(), parameters
        Path("imported").unlink()


def test_a_token_in_a_librarys_error_reaches_no_file(quick, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "not-a-real-token-0123")
    leaking = Quantizer(Mock(side_effect=OSError(f"401 with {secret}")))
    with patch.dict(QUANTIZERS, nf4=leaking):
        study = qr.sweep(**quick | {"quantize": "nf4", "max_steps": 1})
    assert "401 with ***" in study.runs[0].result["failed"]["nf4"]
    assert not [file for file in study.path.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


def test_names_and_labels_stay_text_in_every_file_of_a_study(quick):
    name = "=1+1 <script>$x$_|&"
    pd.read_csv(quick["task"]).replace({"positive": "<img src=x>"}).to_csv(f"{name}.csv", index=False)
    study = qr.sweep(**quick | {"task": f"{name}.csv", "max_steps": 1}, seed=[0, 1])
    page = BeautifulSoup((study.path / "report.html").read_text(), "html.parser")
    assert name in page.text and not page("script")
    for table in ("table.csv", "summary.csv"):
        assert set(pd.read_csv(study.path / table)["task"]) == {f"'{name}"}
    assert r"=1+1 &lt;script&gt;\$x\$\_\|&amp;" in (study.path / "summary.md").read_text()
    assert r"=1+1 \textless{}script\textgreater{}\$x\$\_\textbar{}\&" in (study.path / "summary.tex").read_text()
    outside_code = "".join((study.runs[0].path / "README.md").read_text().split("```")[::2])
    assert "&lt;img src=x&gt;" in outside_code and "<" not in outside_code
