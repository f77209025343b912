"""Chat fine-tuning, and the Chat and Adapters lines of the pitfalls."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, first_gradients, interrupted_after, page, plan_for, write_lines
from peft import PeftModel
from transformers import AutoModelForCausalLM

import qresearch as qr

IDS = torch.tensor([[1, 20, 21, 3, 2, 30, 31]])


def exchanges(count):
    return [{"prompt": f"{'?' * (index % 7)}{index}", "completion": "yes"} for index in range(count)]


@pytest.fixture(scope="module")
def chat(tmp_path_factory, toys, plain):
    task = write_lines(tmp_path_factory.mktemp("data") / "chat.jsonl", exchanges(100))
    return {"task": task, "model": toys("llama", head="causal"), "max_steps": 10, "max_new_tokens": 8} | plain


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids).logits


def test_a_model_learns_its_reply_and_when_to_stop(chat):
    events = []
    run = qr.run(**chat | {"max_steps": 40, "lr": 1e-2, "quantize": ["int8", "nf4"]}, callbacks=events.append)
    for name in ("dense", "int8", "nf4"):
        assert qr.load(run, name).predict(["?5", [{"role": "User", "content": "7"}]]) == ["yes", "yes"]
    assert run.result["before"]["gain"]["interval"][1] < -2 and run.result["before"]["samples"][0]["reply"] != "yes"
    assert "the starting model" in page(run)
    assert events == [json.loads(line) for line in (run.path / "events.jsonl").read_text().splitlines()]
    assert list(dict.fromkeys(event["event"] for event in events)) == ["start", "step", "evaluation", "end"]


def test_with_pad_equal_to_eos_two_replies_have_two_end_labels(chat):
    plan = plan_for(**chat, packing=False)
    tokens, end = plan.examples(plan.splits.train).tokens, plan.tokenizer.eos_token_id
    batch = tokens.batch(np.array([tokens.lengths.argmin(), tokens.lengths.argmax()]))
    assert plan.tokenizer.pad_token_id == end and batch["lengths"][0] < batch["lengths"][1]
    assert plan.tokenizer.decode(batch["targets"][batch["targets"] >= 0]) == "yes<end>yes<end>"
    network = plan.objective.network(AutoModelForCausalLM.from_pretrained(chat["model"]), packing=False)
    assert network(**batch)[:, 1].tolist() == [4, 4]


def test_rows_that_truncation_leaves_without_labels_are_counted(chat):
    run = qr.run(**chat | {"max_length": 10})
    ((reason, count),) = run.result["training"]["left_out"].items()
    assert 0 < count < 80 and f"{count} of the training rows {reason}" in page(run)
    with pytest.raises(qr.InputError, match="Raise max_length"):
        qr.run(**chat | {"max_length": 4})


def test_gradients_do_not_depend_on_accumulation_or_checkpointing(chat):
    rows = [row | {"completion": "y" * (1 + index % 5)} for index, row in enumerate(exchanges(100))]
    uneven = chat | {"task": write_lines("uneven.jsonl", rows), "limit": 8, "max_grad_norm": 0}
    whole, parts = (first_gradients(**uneven | {"batch_size": size, "accumulate": 8 // size}) for size in (8, 2))
    assert whole["model.lm_head.weight"].norm() > 0.01
    torch.testing.assert_close(parts, whole, atol=1e-5, rtol=0)
    assert_same_weights(*(qr.run(**chat, method="lora", gradient_checkpointing=on) for on in (False, True)))


@pytest.mark.parametrize(("tied", "method"), [(True, "lora"), (False, "lora"), (True, "qlora")])
def test_new_tokens_survive_merging_and_reloading(chat, toys, tied, method):
    rows = [row | {"completion": "<one><two>"} for row in exchanges(100)]
    model = toys("llama", head="causal", vocab_size=104, tie_word_embeddings=tied)
    more = {"task": write_lines("new.jsonl", rows), "model": model, "new_tokens": ["<one>", "<two>"], "method": method}
    run, ids = qr.run(**chat | more), torch.tensor([[1, 20, 3, 2, 104, 105]])
    merged = logits(AutoModelForCausalLM.from_pretrained(run.path / "dense"), ids)
    torch.testing.assert_close(merged, logits(qr.load(run, "adapter").model, ids), atol=1e-4, rtol=0)
    assert (merged[..., 104] - merged[..., 105]).abs().max() > 0.01, "both start at the mean, and must have moved apart"
    assert run.result["before"]["gain"]["value"] < 0


def test_stock_peft_opens_the_adapter_and_its_checkpoints(chat):
    def opened(folder):
        return logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(chat["model"]), folder).eval())

    with interrupted_after(7):
        qr.run(**chat, method="lora", out="run")
    base = logits(AutoModelForCausalLM.from_pretrained(chat["model"]))
    assert (opened("run/checkpoints/step-5") - base).abs().max() > 0.01
    run = qr.run(**chat, method="lora", out="run")
    torch.testing.assert_close(opened(run.path / "adapter"), logits(qr.load(run).model), atol=1e-4, rtol=0)


def test_logits_are_made_a_few_tokens_at_a_time(chat, monkeypatch):
    whole, sizes, forward = first_gradients(**chat), [], torch.nn.Linear.forward
    monkeypatch.setattr("qresearch.models.networks.LOGITS_AT_ONCE", 5 * 160)

    def watched(layer, inputs):
        sizes.extend([inputs.shape[:-1].numel()] * (layer.out_features == 160))
        return forward(layer, inputs)

    monkeypatch.setattr(torch.nn.Linear, "forward", watched)
    monkeypatch.setattr("qresearch.models.hardware.Hardware.matmul", "default")
    torch.testing.assert_close(first_gradients(**chat), whole, atol=1e-5, rtol=0)
    assert max(sizes) == 5


def test_device_map_and_a_template_of_choice(chat):
    run = qr.run(**chat, device_map="auto", chat_template="chatml", method="lora", max_length=64)
    assert (
        qr.load(run)
        .tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        .startswith("<|im_")
    )
    assert run.result["before"]["gain"]["value"] < 0


def test_a_conversation_without_an_assistant_is_named_by_row(chat):
    asked = {"role": "user", "content": "a"}
    rows = [{"messages": [asked, {"role": "assistant", "content": "b"}]}, {"messages": [asked]}]
    with pytest.raises(qr.InputError, match="line 2: the conversation has no assistant turn"):
        qr.run(**chat | {"task": write_lines("wrong.jsonl", rows)})
    assert not Path("runs").exists()


def test_the_real_chat_tasks_load(real_data):
    sizes = [
        [len(split) for split in qr.load_task(name, real_data).splits.values()] for name in ("gsm8k", "self_instruct")
    ]
    assert sizes == [[7473, 1319], [175, 252]]
