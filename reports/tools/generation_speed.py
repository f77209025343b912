"""A chat run's GGUF variants, beside stock `generate` on its dense model: one prompt at a time, and eight at once.

python -m reports.tools.generation_speed RUN
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from transformers import AutoModelForCausalLM, AutoTokenizer

import qresearch as qr


def stock_writer(folder: Path) -> Callable[[list[str]], list[str]]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def write(prompts: list[str]) -> list[str]:
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        given = tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**given, max_new_tokens=96, do_sample=False)
        return tokenizer.batch_decode(ids[:, given.input_ids.shape[1] :], skip_special_tokens=True)

    return write


def main(run: Path) -> None:
    prompts = pd.read_json("runs/snips-requests/test.jsonl", lines=True).prompt.tolist()
    count = partial(AutoTokenizer.from_pretrained(run / "dense"), add_special_tokens=False, return_length=True)
    writers = {"stock": stock_writer(run / "dense")}
    writers |= {name: qr.load(run, name).predict for name in ("f16", "q8_0", "q4_0")}
    for size in (1, 8):
        speeds = {name: [] for name in writers}
        for start in range(0, 6 * size, size):  # The first round warms up.
            for name, write in writers.items():
                began = time.perf_counter()
                replies = write(prompts[start : start + size])
                speeds[name].append(sum(count(replies).length) / (time.perf_counter() - began))
        for name, found in speeds.items():
            ratios = [ours / stock for ours, stock in zip(found, speeds["stock"], strict=True)][1:]
            print(
                f"{size} at a time, {name}: {statistics.median(found[1:]):.1f} tokens/s, "
                f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
