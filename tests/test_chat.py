"""Chat fine-tuning, and the Chat and Adapters lines of the pitfalls."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, first_gradients, interrupted_after, page, spec_for, write_lines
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
    spec = spec_for(**chat, packing=False)
    tokens, end = spec.model.examples(spec.data.splits.train).tokens, spec.model.tokenizer.eos_token_id
    batch = tokens.batch(np.array([tokens.lengths.argmin(), tokens.lengths.argmax()]))
    assert spec.model.tokenizer.pad_token_id == end and batch["lengths"][0] < batch["lengths"][1]
    assert spec.model.tokenizer.decode(batch["targets"][batch["targets"] >= 0]) == "yes<end>yes<end>"
    network = spec.model.objective.network(AutoModelForCausalLM.from_pretrained(chat["model"]), packing=False)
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


def learnt_texts(spec):
    """For each training sequence, what is read before its first target, and its targets."""
    tokens, found = spec.model.examples(spec.data.splits.train).tokens, []
    for index in range(len(tokens)):
        batch = tokens.batch(np.array([index]))
        ids, targets = batch["input_ids"].flatten(), batch["targets"].flatten()
        first = int((targets >= 0).nonzero()[0])
        found.append((ids[: first + 1].tolist(), spec.model.tokenizer.decode(targets[targets >= 0])))
    return found


def spec_of(chat, row, **more):
    write_lines("rows/train.jsonl", [row, row])
    for split in ("dev", "test"):
        turns = [{"role": "user", "content": split}, {"role": "assistant", "content": "Yes."}]
        write_lines(f"rows/{split}.jsonl", [{"messages": turns}] * 2)
    return spec_for(**chat | {"task": "rows", "max_length": 130} | more)


ASK, CALL = {"role": "user", "content": "Lamp?"}, {"name": "f", "arguments": '{"n": 2}'}
TOOLS = {
    "OpenAI": {
        "messages": [
            ASK,
            {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "type": "function", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "4"},
            {"role": "assistant", "content": "Four."},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "strict": 1}}],
    },
    "ShareGPT": {
        "conversations": [
            {"from": role, "value": value}
            for role, value in (
                ("human", "Lamp?"),
                ("function_call", json.dumps(CALL)),
                ("observation", "4"),
                ("gpt", "Four."),
            )
        ],
        "tools": '[{"name": "f", "strict": 1}]',
    },
}


@pytest.mark.parametrize("shape", TOOLS)
def test_calls_of_tools_are_learnt_and_a_template_that_drops_them_is_refused(chat, shape):
    with pytest.raises(qr.InputError, match="chat template drops 'tool_calls', 'tools'"):
        spec_of(chat, TOOLS[shape])
    Path("tools.jinja").write_text(
        "{{ tools[0].function | tojson if tools }}{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}"
        "{% for call in turn.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}"
        "<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    spec = spec_of(chat, TOOLS[shape], chat_template="tools.jinja")
    (prompt, learnt), _ = learnt_texts(spec)
    assert learnt == 'f{"n": 2}<end>Four.<end>'
    sent = spec.model.objective.texts(spec.model.tokenizer, [{"messages": [ASK], "tools": TOOLS[shape]["tools"]}])
    assert [spec.model.tokenizer.decode(prompt)] == sent == ['{"name": "f", "strict": 1}<user>Lamp?<end><assistant>']


def test_a_turn_without_weight_is_only_context(chat):
    turns = [
        ASK,
        {"role": "assistant", "content": "no", "weight": 0},
        ASK,
        {"role": "assistant", "content": "4", "weight": 1},
    ]
    spec = spec_of(chat, {"messages": turns})
    (prompt, learnt), _ = learnt_texts(spec)
    assert learnt == "4<end>" and [spec.model.tokenizer.decode(prompt)] == spec.model.objective.texts(
        spec.model.tokenizer, [turns[:3]]
    )
    plain = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
    assert (
        spec_of(chat, {"messages": turns[2:]}).data.task.fingerprint
        == spec_of(chat, {"messages": plain[2:]}).data.task.fingerprint
    )


@pytest.mark.parametrize("reply", [{"content": "<think>hm</think>4"}, {"content": "4", "reasoning_content": "hm"}])
def test_all_reasoning_is_learnt_after_the_prompt_that_predict_sends(chat, reply):
    turns = [ASK, {"role": "assistant"} | reply] * 2
    stripping = (
        "{% for turn in messages %}<{{ turn.role }}>{% set thought, _, said = turn.content.rpartition('</think>') %}"
        "{% if turn.role == 'assistant' and loop.last %}THOUGHT{% endif %}{{ said }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant><think>{% endif %}"
    )
    Path("think.jinja").write_text(
        stripping.replace("THOUGHT", "<think>{{ turn.reasoning_content or thought[7:] }}</think>")
    )
    spec = spec_of(chat, {"messages": turns}, chat_template="think.jinja")
    prompts = spec.model.tokenizer(spec.model.objective.texts(spec.model.tokenizer, [turns[:1], turns[:3]])).input_ids
    assert learnt_texts(spec)[:2] == [(prompt, "hm</think>4<end>") for prompt in prompts]
    Path("think.jinja").write_text(stripping.replace("THOUGHT", ""))
    with pytest.raises(qr.InputError, match="chat template drops 'reasoning'"):
        spec_of(chat, {"messages": turns}, chat_template="think.jinja")


def test_a_file_of_instructions_is_asked_as_it_was_trained(chat, monkeypatch):
    row = {"instruction": "Add", "input": "1 2", "system": "Hm", "history": [["a", "b"]], "output": "3"}
    monkeypatch.setattr(
        "qresearch.objectives.lm.chat.Chat.write",
        lambda self, network, tokenizer, inputs, decoding: [
            {"prediction": tokenizer.decode(prompt)} for prompt in self.prompts(tokenizer, inputs)
        ],
    )
    frame = qr.predict_file(chat["model"], write_lines("new.jsonl", [row, {"instruction": ""}]))
    assert frame.prediction[0] == "<system>Hm<end>;<user>a<end>;<assistant>b<end>;<user>Add\n\n1 2<end>;<assistant>"
    assert frame.prediction.isna().tolist() == [False, True] and frame.history[0] == row["history"]
