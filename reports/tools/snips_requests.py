"""A task for chat, in runs/snips-requests: Snips requests, each with its intent and slots as JSON.

python -m reports.tools.snips_requests
"""

import json
import random
from pathlib import Path

from qresearch.config.files import write_text
from qresearch.data.catalog import TINYNLP
from qresearch.data.formats.layouts import snips_requests
from qresearch.data.sources import find_local

FOLDER = "runs/snips-requests"


def exchanges(files: list[Path]) -> list[str]:
    """In a seeded order. A slot that is filled twice has its values joined."""
    lines = []
    for intent, requests in map(snips_requests, files):
        for pieces in requests:
            slots = {"intent": intent}
            for name, text in ((piece["entity"], piece["text"].strip()) for piece in pieces if piece["entity"]):
                slots[name] = f"{slots[name]}; {text}" if name in slots else text
            prompt = " ".join("".join(piece["text"] for piece in pieces).split())
            lines.append(json.dumps({"prompt": prompt, "completion": json.dumps(slots, ensure_ascii=False)}) + "\n")
    return random.Random(0).sample(lines, len(lines))


if __name__ == "__main__":
    # A sample that trains in minutes: the test rows are from Snips' validation files.
    _, files = find_local(TINYNLP["snips"], None)
    train, test = exchanges(files["train"]), exchanges(files["dev"])
    for name, lines in {"train": train[:1400], "dev": train[1400:1450], "test": test[:200]}.items():
        write_text(Path(FOLDER, f"{name}.jsonl"), "".join(lines))
