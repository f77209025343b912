"""How much slower training is when another program takes a core: `python -m reports.tools.sharing [ROUNDS]`.

Each setting trains a model of MiniLM's shape in a process of its own, alone and then beside a busy loop.
"""

import json
import os
import statistics
import subprocess
import sys

# What the process imports before torch and after it.
SETTINGS = {
    "torch alone": ("", ""),
    "qresearch imported first": ("import qresearch", ""),
    "torch imported first": ("", "import qresearch"),
}
TIMING = """
{before}
import json, subprocess, sys, time
import torch
{after}
from transformers import BertConfig, BertModel

model = BertModel(BertConfig(vocab_size=1000, hidden_size=384, num_hidden_layers=6, intermediate_size=1536))
optimizer, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(1000, (32, 14))


def seconds_per_step(steps):
    began = time.perf_counter()
    for _ in range(steps):
        model(tokens).pooler_output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return (time.perf_counter() - began) / steps


seconds_per_step(3)
alone = seconds_per_step(8)
busy_loop = subprocess.Popen([sys.executable, "-c", "while True: pass"])
try:
    print(json.dumps([alone, seconds_per_step(4)]))
finally:
    busy_loop.kill()
"""


def main(rounds: int = 3) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "KMP_"))}
    timings: dict[str, list[list[float]]] = {name: [] for name in SETTINGS}
    for _ in range(rounds):
        for name, (before, after) in SETTINGS.items():
            command = [sys.executable, "-c", TIMING.format(before=before, after=after)]
            timings[name].append(json.loads(subprocess.check_output(command, env=environment)))
    for name, pairs in timings.items():
        alone, shared = (
            f"{1000 * statistics.median(seconds):.0f} ms (at worst {1000 * max(seconds):.0f})"
            for seconds in zip(*pairs, strict=True)
        )
        print(f"{name}: a step takes {alone} alone, and {shared} beside a busy loop")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
