"""The padding-free path computes what the stock model does."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import padded, random_tokens
from hypothesis import given, settings
from hypothesis import strategies as st

from qresearch.config.parameters import Config
from qresearch.models import attention
from qresearch.models.adapters import add_lora
from qresearch.models.architectures import ARCHITECTURES
from qresearch.models.layers import blocks
from qresearch.models.networks import Classifier
from qresearch.models.source import find_model
from qresearch.models.toys import save_toy, toy_model
from qresearch.quantization.bnb import load_quantized
from qresearch.sparsity.masks import Target, apply_masks, magnitude_masks


def build(family, method):
    if method == "qlora":
        model = load_quantized(find_model(save_toy(Path("toy"), family)), "nf4", "cpu")
    else:
        model = toy_model(family)
    if method != "full":
        model = add_lora(model, Config())
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.05)
    if method == "sparse lora":
        apply_masks(model, magnitude_masks(model, Target(0.5), {}))
    for layer in model.modules():  # Training mode, so the dropout branches run, but at a rate that drops nothing.
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 1e-9
    return model.train()


@pytest.mark.parametrize("method", ["full", "lora", "qlora", "sparse lora"])
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_logits_loss_and_gradients_are_the_stock_models(family, method):
    model = build(family, method)
    batch = random_tokens([70, 3, 1, 120, 9, 64], segments=family in ("bert", "albert")).batch(np.arange(6))
    labels, trained = torch.tensor([0, 1, 1, 0, 1, 0]), [value for value in model.parameters() if value.requires_grad]
    stock = model(**padded(batch), labels=labels)
    onednn = method == "full" and torch.backends.mkldnn.is_available()
    for matmul in ("default", "onednn")[: 1 + onednn]:
        classifier = Classifier(model, matmul=matmul)
        with classifier.running():
            logits = classifier(**batch)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        assert classifier.path == "padding-free"
        torch.testing.assert_close((logits, loss), (stock.logits, stock.loss), atol=1e-4, rtol=0)
        expected = torch.autograd.grad(stock.loss, trained, retain_graph=True)
        loss.backward()
        torch.testing.assert_close([value.grad for value in trained], expected, atol=1e-4, rtol=0)
        model.zero_grad()
    assert max(grad.abs().max() for grad in expected) > 0.01


@pytest.mark.parametrize("family", [*ARCHITECTURES, "camembert"])
def test_a_rows_prediction_does_not_depend_on_its_neighbours(family):
    classifier = Classifier(toy_model(family))

    @settings(max_examples=8, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.integers(1, 128), min_size=2, max_size=12))
    def check(lengths):
        tokens = random_tokens(lengths)
        with classifier.eval().running(), torch.no_grad():
            alone = torch.cat([classifier(**tokens.batch(np.array([row]))) for row in range(len(lengths))])
        np.testing.assert_allclose(classifier.outputs(tokens), alone, atol=1e-5)

    check()


def test_no_work_is_done_for_padding_or_for_unread_tokens_of_the_last_layer():
    model, seen = toy_model(), []
    for block in blocks(model):
        block.intermediate.register_forward_hook(lambda layer, args, output: seen.append(args[0].shape[:2].numel()))
    Classifier(model).outputs(random_tokens([70, 3, 9]))
    assert seen == [82, 3]


def test_many_short_texts_share_their_attention_calls():
    lengths = np.random.default_rng(0).integers(3, 12, size=256)
    assert len(attention.Layout(lengths, False, torch.device("cpu")).buckets) <= 3


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older torch gets padded buckets")
def test_the_variable_length_kernel_is_called_as_torch_documents_it(family, monkeypatch):
    """The kernel needs a GPU, so a plain loop with its signature stands in for it."""
    calls = []

    def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
        calls.append((cu_seq_q.dtype, cu_seq_k.tolist(), max_q, max_k))
        parts = (states.transpose(0, 1).split(cu_seq_q.diff().tolist(), dim=1) for states in (query, key, value))
        options = {"scale": scale, "is_causal": window_size == (-1, 0)}
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*states, **options) for states in zip(*parts, strict=True)], dim=1).transpose(0, 1)

    classifier, tokens = Classifier(toy_model(family)), random_tokens([9, 5, 2])
    expected = classifier.outputs(tokens)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "_has_varlen_kernel", lambda value, rate: True)
    np.testing.assert_allclose(classifier.outputs(tokens), expected, atol=1e-5)
    assert calls == [(torch.int32, [0, 9, 14, 16], 9, 9)]
