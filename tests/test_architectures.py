"""The manual's table of architectures is what a run of each does."""

import numpy as np
import pytest
import torch
from architectures import MODELS, documented, outcome_for

from qresearch.backends.onnx.export import onnx_model
from qresearch.models.toys import toy_model
from qresearch.serving.language import GREEDY, Reply
from qresearch.serving.model import Runner

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("modernbert", "mixtral"))) for name in MODELS]
)
def test_an_architecture_does_what_the_manual_says(name, tmp_path):
    assert outcome_for(name, tmp_path) == documented()[name]


@pytest.mark.parametrize("name", ["qwen2", "mistral"])
def test_a_traced_decoder_generates_as_the_stock_one_through_its_cache(name):
    model, ids = toy_model(name, **MODELS[name]).eval(), list(range(5, 12))
    stock = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, eos_token_id=None)[0, len(ids) :]
    graph = onnx_model(model, {}, False).SerializeToString()
    reply = Reply(ids, {"stops": [], "max_new_tokens": 12}, str, GREEDY)
    Runner(graph, 1).write([reply])
    assert reply.tokens == stock.tolist() and b"site-packages" not in graph


@pytest.mark.parametrize(
    ("name", "head"), [("modernbert", "classifier"), pytest.param("mpnet", "span", marks=pytest.mark.slow)]
)
def test_a_traced_graph_takes_padded_batches_of_any_size(name, head):
    model = toy_model(name, head=head, **MODELS[name]).eval()
    session = Runner(onnx_model(model, {}, False).SerializeToString(), 1).session
    for rows, length in ((1, 1), (7, 100)):
        ids, mask = torch.randint(4, 99, (rows, length)), (torch.arange(length) < length - torch.arange(rows)[:, None])
        found = session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.long().numpy()})[0]
        stock = model(ids, attention_mask=mask.long())
        np.testing.assert_allclose(found[..., 0] if head == "span" else found, stock[0].detach(), atol=1e-4)
