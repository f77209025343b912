"""The peers: training and prediction as stock transformers does them, with none of our code in the loop."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    PreTrainedModel,
    PrinterCallback,
    Trainer,
)

from qresearch.config.files import Result
from qresearch.data.task import inputs_of, labels_of
from qresearch.models.hardware import DTYPES
from qresearch.models.patches import import_bitsandbytes
from qresearch.models.tokens import Tokens
from qresearch.objectives.metrics import is_loss
from qresearch.runs.plan import Plan
from qresearch.training.arguments import step_counts, training_arguments
from qresearch.training.trainer import parameter_groups


# A peer gets the rows and the settings of one of our plans, fused AdamW included, so only the implementation differs.
def stock_model(plan: Plan) -> PreTrainedModel:
    torch.manual_seed(plan.config.seed)
    options = {
        "num_labels": max(len(plan.task.labels), 1),
        "pad_token_id": plan.tokenizer.pad_token_id,
        "dtype": torch.float32,
        "ignore_mismatched_sizes": True,
        "attn_implementation": plan.source.config._attn_implementation,  # Not a kernel that config.json may name.
    }
    return AutoModelForSequenceClassification.from_pretrained(plan.source.location, **options).to(plan.hardware.device)


def _encode(plan: Plan, inputs: list, **options: Any) -> Any:
    sides = [list(side) for side in zip(*inputs, strict=True)] if plan.task.paired else [inputs]
    return plan.tokenizer(*sides, truncation=True, max_length=plan.config.max_length, **options)


def stock_rows(plan: Plan, rows: Dataset, padding: str | bool = False) -> Dataset:
    return Dataset.from_dict({**_encode(plan, inputs_of(rows), padding=padding), "labels": labels_of(rows)})


def stock_trainer(
    plan: Plan, rows: Dataset, steps: int, scratch: Path, settings: dict[str, Any], **options: Any
) -> Trainer:
    "`settings` override the plan's training arguments, and `options` go to the `Trainer`."
    model, arguments = stock_model(plan), training_arguments(plan.config, plan.hardware, steps, scratch, **settings)
    optimizer = torch.optim.AdamW(
        parameter_groups(model, model, arguments, plan.config.head_lr_factor or 1), fused=True
    )
    trainer = Trainer(
        model, arguments, DataCollatorWithPadding(plan.tokenizer), rows, optimizers=(optimizer, None), **options
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


@torch.inference_mode()
def stock_logits(plan: Plan, model: PreTrainedModel, inputs: list) -> np.ndarray:
    "In batches of 32, in the order given, each padded to its longest row."
    batches = (
        _encode(plan, inputs[start : start + 32], padding=True, return_tensors="pt")
        for start in range(0, len(inputs), 32)
    )
    return torch.cat([model.eval()(**batch.to(model.device)).logits for batch in batches]).float().cpu().numpy()


# QLoRA follows peft's guide, on our tokens with our labels. It gets gradient checkpointing only if our side has it.
def _chat_rows(tokens: Tokens) -> Dataset:
    rows = []
    for row in range(len(tokens)):
        ids, targets = (tokens.batch(np.array([row]))[name].tolist() for name in ("input_ids", "targets"))
        labels = [-100, *(target if target >= 0 else -100 for target in targets)]
        rows.append({"input_ids": [*ids, targets[-1]], "labels": labels})
    return Dataset.from_list(rows)


def stock_qlora(plan: Plan, rows: Dataset, steps: int, scratch: Path, **options: Any) -> Trainer:
    "Takes `rows` in their order. `options` go to the `Trainer`."
    config, hardware = plan.config, plan.hardware
    import_bitsandbytes()  # The kernel that this keeps out is not used in training.
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=config.quant_type,
        bnb_4bit_use_double_quant=config.double_quant,
        bnb_4bit_compute_dtype=DTYPES[hardware.precision(config.precision)],
    )
    base = AutoModelForCausalLM.from_pretrained(
        plan.source.location,
        quantization_config=four_bits,
        device_map={"": hardware.device},
        attn_implementation=plan.source.config._attn_implementation,
    )
    base.config.use_cache = False
    lora = LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    trainer = Trainer(
        get_peft_model(prepare_model_for_kbit_training(base, config.gradient_checkpointing), lora),
        training_arguments(config, hardware, steps, scratch, train_sampling_strategy="sequential"),
        DataCollatorForSeq2Seq(plan.tokenizer),
        _chat_rows(plan.examples(rows, training=True).tokens),
        **options,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


# To compare scores, the stock Trainer does a whole run: batches grouped by length, and its own choice of the best
# epoch.
def stock_score(plan: Plan, scratch: Path) -> float:
    "The headline metric on the reported rows."
    splits, metric = plan.splits, plan.config.select_by
    settings: Result = {
        "train_sampling_strategy": "group_by_length",
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "save_only_model": True,
    }
    settings |= {
        "load_best_model_at_end": True,
        "metric_for_best_model": metric,
        "greater_is_better": not is_loss(metric),
    }
    rows, validation = stock_rows(plan, splits.train), stock_rows(plan, splits.validation)
    trainer = stock_trainer(
        plan, rows, step_counts(plan.config, len(rows))[1], scratch, settings, eval_dataset=validation
    )
    trainer.compute_metrics = lambda found: plan.objective.score(found.predictions, found.label_ids)
    trainer.train()
    logits = stock_logits(plan, trainer.model, inputs_of(splits.test))
    return plan.objective.score(logits, labels_of(splits.test))[plan.metric]
