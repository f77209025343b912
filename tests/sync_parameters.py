"""Bring the parameters of nbs/train.ipynb in line with `Config`, and give each new one a row in docs/parameters.md."""

import json
import re
from pathlib import Path

from qresearch.config.parameters import PARAMETERS

ROOT = Path(__file__).parents[1]
meanings = {name: item.metadata["meaning"] for name, item in PARAMETERS.items()}

notebook = json.loads((file := ROOT / "nbs/train.ipynb").read_text(encoding="utf-8"))
(cell,) = (cell for cell in notebook["cells"] if "parameters" in cell["metadata"].get("tags", ()))
cell["source"][1:-1] = [f"{name} = ...  # {meaning}\n" for name, meaning in meanings.items()]
file.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

lines = (file := ROOT / "docs/parameters.md").read_text(encoding="utf-8").splitlines()
place = 0
for name, meaning in meanings.items():
    rows = [at for at, line in enumerate(lines) if re.match(rf"\| [^|]*`{name}`", line)]
    place = rows[0] if rows else place + 1  # Below the field before it.
    if not rows:
        lines.insert(place, f"| `{name}` | `{PARAMETERS[name].default!r}` | {meaning} |")
file.write_text("\n".join(lines) + "\n", encoding="utf-8")
