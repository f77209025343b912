"""Generate the parameters cell of nbs/train.ipynb, and the tables of docs/parameters.md."""

import json
from pathlib import Path

from qresearch.cli.flags import NOTEBOOKS
from qresearch.config.parameters import PARAMETERS, SECTIONS
from qresearch.config.settings import spelled
from qresearch.objectives.table import OBJECTIVES

ROOT = Path(__file__).parents[1]
MARK = "<!-- `make export` generates the rest of this page from the parameters' records. -->\n"


def shown(value):
    return "" if value in (None, ()) else f"`{spelled(value)}`"


def row(name):
    parameter = PARAMETERS[name]
    link = f" ([more]({parameter.see}))" if parameter.see else ""
    return f"| `{name}` | {parameter.rule or shown(parameter.default)} | {parameter.meaning}{link} |\n"


def manual():
    text = (ROOT / "docs/parameters.md").read_text(encoding="utf-8").partition(MARK)[0] + MARK
    for heading, names in SECTIONS.items():
        if names:
            text += f"\n## {heading}\n\n| Name | Default | Meaning |\n| --- | --- | --- |\n" + "".join(map(row, names))
    text += "\n## Shrinking\n\n[`shrink`](shrink.md) takes these besides those of a run.\n\n"
    text += "| Name | Meaning |\n| --- | --- |\n"
    text += "".join(f"| `{name}` | {meaning} |\n" for name, meaning in NOTEBOOKS["shrink"].own.items())
    text += "\n## Defaults of the objectives\n\nThese replace the defaults above.\n\n"
    text += "| Objective | Defaults |\n| --- | --- |\n"
    for name, objective in OBJECTIVES.items():
        values = [f"`{parameter}={spelled(value)}`" for parameter, value in objective.defaults.items()]
        if objective.lr_factor != 1:
            values.append(f"`lr` times {objective.lr_factor:g}")
        if values:
            text += f"| {name} | {', '.join(values)} |\n"
    return text


def train_notebook():
    notebook = json.loads((ROOT / "nbs/train.ipynb").read_text(encoding="utf-8"))
    (cell,) = (cell for cell in notebook["cells"] if "parameters" in cell["metadata"].get("tags", ()))
    cell["source"][1:-1] = [f"{name} = ...  # {parameter.meaning}\n" for name, parameter in PARAMETERS.items()]
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


GENERATED = {"docs/parameters.md": manual, "nbs/train.ipynb": train_notebook}

if __name__ == "__main__":
    for file, generate in GENERATED.items():
        (ROOT / file).write_text(generate(), encoding="utf-8")
