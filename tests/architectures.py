"""What each architecture does, from a tiny config. Run this file to write the table in docs/architectures.md."""

import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

import qresearch as qr
from qresearch.backends.onnx.written import is_written
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.toys import save_toy, toy_texts

PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"
ROW = re.compile(r"^\| (?!`model_type`)(`.*`) \| (.*) \| (.*) \|\n", re.MULTILINE)
GROUPED = {"num_key_value_heads": 2, "head": "causal"}
RELATIVE = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
MODELS = dict.fromkeys(ARCHITECTURES, {}) | {
    "modernbert": {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    "deberta-v2": RELATIVE | {"norm_rel_ebd": "layer_norm", "position_biased_input": False, "pooler_hidden_size": 32},
    "mpnet": {},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 8},
    "camembert": {},
    "deberta": {"pooler_hidden_size": 32},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16},
    "convbert": {"embedding_size": 32},
    "roformer": {},
    "squeezebert": {"embedding_size": 32},
    "longformer": {"attention_window": 8},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
    "mistral": GROUPED | {"sliding_window": 8},
    "gemma2": GROUPED,
    "phi3": GROUPED,
    "opt": {"head": "causal", "ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": {"head": "causal"},
    "falcon": {"head": "causal"},
    "mixtral": GROUPED,
    "mamba": {"head": "causal"},
}


def outcome_for(name, folder):
    """How it trains, and its ONNX graph. What is not refused beforehand must work, and stay near its float model."""
    texts, causal = toy_texts(60), MODELS[name].get("head") == "causal"
    rows = pd.DataFrame({"text": [f"{at} {text}" for at, text in enumerate(texts)]})
    task = {"objective": "clm"} if causal else {}
    task["task"] = rows if causal else rows.assign(label=["good" in text for text in texts])
    given = task | {"model": save_toy(folder / "toy", name, **MODELS[name]), "max_steps": 2, "max_length": 32}
    given |= {"max_new_tokens": 4} if causal else {"head_start": "random"}
    given |= {"sparsity": 0.5, "pruning": "sparsegpt", "sparsity_curve": [], "precision": "fp32", "out": folder / "run"}
    try:
        experiment, graph = qr.Experiment(**given, quantize="int8,int4"), None
    except qr.InputError as error:
        reason = re.sub(r" \(.*", "", str(error).replace(given["model"], "it")).removesuffix(". Use bnb8, nf4 or fp4.")
        if " as int8: " not in reason:
            return f"Refused: {reason.split('. ')[0]}", "None"
        experiment, graph = qr.Experiment(**given, quantize="none"), f"Refused: {reason.partition(' as int8: ')[2]}"
    run = experiment.measure()
    variants, sparse = run.result["variants"], qr.load(run, "sparse")
    assert not run.result["failed"], run.result["failed"]
    assert abs(variants["sparse"]["sparsity"] - 0.5) < 0.01
    for variant, tolerance in {} if graph else {"int8": 0.05, "int4": 0.3}.items():
        assert variants[variant]["sparsity"] >= 0.499 and qr.load(run, variant).predict(texts[:2])
        np.testing.assert_allclose(*(variants[each]["metrics"]["loss"] for each in (variant, "sparse")), tolerance)
    return variants["dense"]["path"].capitalize(), graph or ("Hand-written" if is_written(sparse.model) else "Traced")


def documented():
    """The outcome of each architecture in the manual's table."""
    outcomes = {}
    for names, training, graph in ROW.findall(PAGE.read_text()):
        outcomes |= dict.fromkeys(re.findall(r"`(.*?)`", names), (training, graph))
    return outcomes


def write_table(outcomes):
    """Architectures with the same outcome share a row."""
    groups = defaultdict(list)
    for name in MODELS:
        if name in outcomes:
            groups[outcomes[name]].append(f"`{name}`")
    rows = "".join(f"| {', '.join(names)} | {training} | {graph} |\n" for (training, graph), names in groups.items())
    PAGE.write_text(ROW.sub("", PAGE.read_text()).replace("--- |\n", "--- |\n" + rows, 1))


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            outcome = outcome_for(name, Path(scratch))
        print(name, *outcome, sep=": ")
        write_table(documented() | {name: outcome})
