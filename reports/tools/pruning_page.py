"""The report on pruning methods: score against sparsity, and what the zeros save in bytes and in time."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from qresearch.config.files import Result
from qresearch.report.page import Html, Report, bullets, headline, how_to_repeat, join, section, table, tag
from qresearch.report.style import (
    change_cell,
    error_bars,
    figure,
    legend_above,
    look,
    megabytes,
    metric_name,
    points,
    score_label,
    side_by_side,
    span,
    times,
)
from qresearch.results.scores import Estimate, Metric
from reports.tools.common import median_and_range


def _by_method(task: Result) -> dict[str, list[dict[str, Any]]]:
    methods: dict[str, list[dict[str, Any]]] = {}
    for cell in task["cells"]:
        methods.setdefault(cell["method"], []).append(cell)
    return {method: sorted(cells, key=lambda cell: cell["sparsity"]) for method, cells in methods.items()}


def holds_until(cells: list[dict[str, Any]]) -> float:
    """The highest sparsity at which a method is within a point of dense, and was at every lower one."""
    reached = 0.0
    for cell in cells:
        if round(cell["difference"]["value"], 6) < -0.01:
            break
        reached = cell["sparsity"]
    return reached


def _name(task: Result) -> str:
    return task["dense"]["data"]["name"]


def _verdict(task: Result) -> str:
    result = task["dense"]
    reach = {method: holds_until(cells) for method, cells in _by_method(task).items()}
    dense = task["score"]
    held = sorted(filter(reach.get, reach), key=lambda method: -reach[method])
    methods = ", ".join(f"{method} to {reach[method]:.0%}" for method in held) or "no method"
    return (
        f"On {_name(task)} dense scores {points(dense['value'])} {metric_name(result['metric'])} "
        f"({span(dense['interval'])}; a constant answer gives {points(result['chance'])}). Within a point of that: "
        f"{methods}."
    )


def _differences(task: Result) -> Html:
    shares = sorted({cell["sparsity"] for cell in task["cells"] if cell["method"] != "structured"})
    shares = shares or [cell["sparsity"] for cell in task["cells"]]
    rows = []
    for method, cells in _by_method(task).items():
        changes = {cell["sparsity"]: change_cell(Estimate(**cell["difference"])) for cell in cells}
        rows.append([method, *(changes.get(share, "") for share in shares)])
    trained = [cell for cell in task["cells"] if cell["steps"] and not cell["structure"]]
    for name, is_recipe in {"(steps of the recipe)": True, "(steps of training)": False}.items():
        steps = {cell["sparsity"]: cell["steps"] for cell in trained if (cell["method"] == "recipe") == is_recipe}
        if steps:
            rows.append([name, *(f"{steps[share]:,}" for share in shares)])
    return table([f"{_name(task)}: against dense (95% interval)", *(f"{share:.0%}" for share in shares)], rows)


def _curves(task: Result, trained: bool) -> Html:
    result, metric = task["dense"], task["dense"]["metric"]
    methods = {method: cells for method, cells in _by_method(task).items() if bool(cells[0]["steps"]) == trained}
    if not methods:
        return Html()

    def draw(axes: Axes) -> None:
        for index, (method, cells) in enumerate(methods.items()):
            shares = [100 * cell["sparsity"] + 0.5 * (index - len(methods) / 2) for cell in cells]
            scores, intervals = [cell["metrics"][metric] for cell in cells], [cell["interval"] for cell in cells]
            error_bars(axes, shares, scores, intervals, Metric(metric), label=method, **look(method))
        axes.axhline(100 * task["score"]["value"], color="grey", linestyle="--", label="dense")
        if 100 * result["chance"] > axes.get_ylim()[0]:
            axes.axhline(100 * result["chance"], color="grey", linestyle=":", label="a constant")
        legend_above(axes)

    last = max((cells[-1] for cells in methods.values()), key=lambda cell: (cell["sparsity"], cell["metrics"][metric]))
    how = "With training" if trained else "In one shot"
    best = f"The best at {last['sparsity']:.0%} is {last['method']}, with {points(last['metrics'][metric])}"
    if last["interval"][0] <= result["chance"]:
        best = f"At {last['sparsity']:.0%} no method is clearly above a constant answer"
    caption = f"{how} on {_name(task)}. {best}. A bar is the 95% interval."
    if "structured" in methods:
        caption += " The structured model is a small dense one with as many weights."
    return figure(draw, caption, "weights of the blocks pruned (%)", score_label(Metric(metric)))


def _gains(task: Result) -> Html:
    dense = task["dense"]["variants"]["dense"]
    rows: list[list[Any]] = [["dense", "", "", "", megabytes(dense["bytes"]), "", times(1)]]
    for cell in filter(lambda cell: cell["speeds"], task["cells"]):
        shape = cell["structure"] and cell["structure"]["after"]
        name = f"{cell['method']}, {cell['sparsity']:.0%}"
        kept = " / ".join(f"{count:,}" for count in (shape or {}).values())
        sizes = [megabytes(cell["bytes"]), f"{cell['matrix_share']:.1%}" if cell["matrix_share"] else ""]
        faster = median_and_range(np.array(cell["speeds"]) / task["dense_speeds"], times)
        rows.append([name, kept, f"{cell['steps']:,}", change_cell(Estimate(**cell["difference"])), *sizes, faster])
    costs = ["MB", "pruned matrices' bytes", "speed: median (range)"]
    return table([_name(task), "layers / heads / neurons", "steps", "against dense", *costs], rows)


def _method(result: dict[str, Any]) -> Html:
    settings = result["settings"]
    notes = []
    for task in result["tasks"]:
        dense, data = task["dense"], task["dense"]["data"]
        notes.append(
            f"{_name(task)}: the dense run took {dense['training']['steps']:,} steps, and pruning in training has a "
            f"peak learning rate of {task['lr']:g}. Scores are on "
            f"{data['rows'][data['reported_on']]:,} {data['reported_on']} rows; threads in training: "
            f"{dense['environment']['threads']}. {' '.join(dense['notes'])}"
        )
    seeds = "Each cell is one seed; intervals resample rows, and leave out the noise of another seed."
    if len(settings["seeds"]) > 1:
        seeds = f"Each score is the mean of {len(settings['seeds'])} seeds, each with its own dense run; "
        seeds += "its interval covers the noise of the seeds and of the rows."
    recipe = (
        "The sparse recipe has its own steps, learning rate and losses. " if "recipe" in settings["methods"] else ""
    )
    method = (
        "Every method starts from the task's dense run. Those that train learn from it as their teacher "
        f"(distill_hidden={settings['distill_hidden']:g}); static draws its masks at random, and so gains least from "
        f"that start. {recipe}Calibration sees {settings['calibration_rows']:,} training rows. {seeds} "
        "Speeds come from five interleaved rounds on up to 256 test rows, tokenization included."
    )
    return join([tag("p", method), bullets(notes), how_to_repeat(f"{result['call']}.save()", result["environment"])])


def pruning_report(result: dict[str, Any], path: Path) -> Report:
    tasks = result["tasks"]
    curves = side_by_side(*(_curves(task, trained) for task in tasks for trained in (True, False)))
    sections = {
        "answer": join(join([headline(_verdict(task)), _differences(task)]) for task in tasks),
        "curves": section("Score against sparsity", curves),
        "gains": section("Bytes and time", *map(_gains, tasks)),
        "repeat": section("Method", _method(result)),
    }
    return Report(f"Pruning {tasks[0]['dense']['model']['name']}", sections, path)
