"""Training and prediction as stock transformers does them, with none of our code in the loop.

They get the rows and the settings of one of our runs, fused AdamW included, so only the implementation differs.
"""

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
from qresearch.runs.spec import RunSpec
from qresearch.training.arguments import step_counts, training_arguments
from qresearch.training.trainer import parameter_groups


def stock_model(spec: RunSpec) -> PreTrainedModel:
    torch.manual_seed(spec.config.seed)
    options = {
        "num_labels": max(len(spec.data.task.labels), 1),
        "pad_token_id": spec.model.tokenizer.pad_token_id,
        "dtype": torch.float32,
        "ignore_mismatched_sizes": True,
        "attn_implementation": spec.model.source.config._attn_implementation,  # Not a kernel that config.json may name.
    }
    return AutoModelForSequenceClassification.from_pretrained(spec.model.source.location, **options).to(
        spec.model.hardware.device
    )


def _encode(spec: RunSpec, inputs: list, **options: Any) -> Any:
    sides = [list(side) for side in zip(*inputs, strict=True)] if spec.data.task.paired else [inputs]
    return spec.model.tokenizer(*sides, truncation=True, max_length=spec.config.max_length, **options)


def stock_rows(spec: RunSpec, rows: Dataset, padding: str | bool = False) -> Dataset:
    return Dataset.from_dict({**_encode(spec, inputs_of(rows), padding=padding), "labels": labels_of(rows)})


def stock_trainer(
    spec: RunSpec, rows: Dataset, steps: int, scratch: Path, settings: dict[str, Any], **options: Any
) -> Trainer:
    "`settings` override the run's training arguments, and `options` go to the `Trainer`."
    model = stock_model(spec)
    arguments = training_arguments(spec.train, spec.model.hardware, steps, scratch, **settings)
    optimizer = torch.optim.AdamW(
        parameter_groups(model, model, arguments, spec.config.head_lr_factor or 1), fused=True
    )
    trainer = Trainer(
        model, arguments, DataCollatorWithPadding(spec.model.tokenizer), rows, optimizers=(optimizer, None), **options
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


@torch.inference_mode()
def stock_logits(spec: RunSpec, model: PreTrainedModel, inputs: list) -> np.ndarray:
    "In batches of 32, in the order given, each padded to its longest row."
    batches = (
        _encode(spec, inputs[start : start + 32], padding=True, return_tensors="pt")
        for start in range(0, len(inputs), 32)
    )
    return torch.cat([model.eval()(**batch.to(model.device)).logits for batch in batches]).float().cpu().numpy()


def _chat_rows(tokens: Tokens) -> Dataset:
    rows = []
    for row in range(len(tokens)):
        batch = tokens.batch(np.array([row]))
        ids, targets = batch["input_ids"].tolist(), batch["targets"].tolist()
        labels = [-100, *(target if target >= 0 else -100 for target in targets)]
        rows.append({"input_ids": [*ids, targets[-1]], "labels": labels})
    return Dataset.from_list(rows)


def stock_qlora(spec: RunSpec, rows: Dataset, steps: int, scratch: Path, **options: Any) -> Trainer:
    """QLoRA as in peft's guide, on our tokens and labels, in the order of `rows`. It gets gradient checkpointing only
    if our side has it. `options` go to the `Trainer`."""
    config, hardware = spec.config, spec.model.hardware
    import_bitsandbytes()  # The kernel that this keeps out is not used in training.
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=config.quant_type,
        bnb_4bit_use_double_quant=config.double_quant,
        bnb_4bit_compute_dtype=DTYPES[hardware.precision(config.precision)],
    )
    base = AutoModelForCausalLM.from_pretrained(
        spec.model.source.location,
        quantization_config=four_bits,
        device_map={"": hardware.device},
        attn_implementation=spec.model.source.config._attn_implementation,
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
        training_arguments(spec.train, hardware, steps, scratch, train_sampling_strategy="sequential"),
        DataCollatorForSeq2Seq(spec.model.tokenizer),
        _chat_rows(spec.model.examples(rows, training=True).tokens),
        **options,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def stock_score(spec: RunSpec, scratch: Path) -> float:
    """The main metric on the test set, after a whole run with batches grouped by length and its own best epoch."""
    splits = spec.data.splits
    metric = spec.train.select_by or spec.data.metric
    settings: Result = {
        "train_sampling_strategy": "group_by_length",
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "save_only_model": True,
        "load_best_model_at_end": True,
        "metric_for_best_model": metric,
        "greater_is_better": spec.model.objective.metric(metric).higher_is_better,
    }
    rows, validation = stock_rows(spec, splits.train), stock_rows(spec, splits.validation)
    trainer = stock_trainer(
        spec, rows, step_counts(spec.train, len(rows))[1], scratch, settings, eval_dataset=validation
    )
    trainer.compute_metrics = lambda output: spec.model.objective.score(output.predictions, output.label_ids)
    trainer.train()
    logits = stock_logits(spec, trainer.model, inputs_of(splits.test))
    return spec.model.objective.score(logits, labels_of(splits.test))[spec.data.metric]
