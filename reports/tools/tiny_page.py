"""The report on tiny models: score against bytes, beside the authors' figures and TF-IDF."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from qresearch.config.files import Result
from qresearch.report.page import Html, Report, bullets, headline, how_to_repeat, join, note, section, table, tag
from qresearch.report.style import (
    change_cell,
    error_bars,
    figure,
    kilobytes,
    log_scale,
    nth_look,
    points,
    side_by_side,
    span,
    with_interval,
)
from qresearch.results.scores import Estimate, Metric

# The means of the accuracies in the authors' logs, for `embbert` pretrained on BookCorpus (Bravin et al., 2025).
AUTHORS = {"imdb": 0.841, "news": 0.905, "limit": 0.764, "emotion": 0.896, "nlu": 0.882, "snips": 0.977, "sst2": 0.793}
_BAG = "TF-IDF, logistic regression"
_WITHOUT_ATTENTION = (_BAG, "static", "nano-embedder")


def _name(task: Result) -> str:
    return task["data"]["name"]


def _way(task: Result, name: str) -> dict[str, Any]:
    return next(row for row in task["ways"]["rows"] if row["name"] == name)


def _shipped(task: Result, student: str) -> dict[str, dict[str, Any]]:
    "The `accuracy` and `bytes` of each model as it would be deployed, by its name."
    models = {row["name"]: row["variants"]["int8"] for row in task["family"]}
    ways = task["ways"]["rows"] if task["ways"] else []
    for way in ways:
        if way["name"] in ("distilled", "pretrained"):
            models[f"{student}, {way['name']}"] = way["variants"]["int8"]
    models |= {f"{row['name']}, distilled": row["variants"]["int8"] for row in task["static"]}
    return models | {task["teacher"]["name"]: task["teacher"]["variants"]["int8"], _BAG: task["bag_of_words"]}


def _names(result: dict[str, Any]) -> list[str]:
    return max((list(_shipped(task, result["settings"]["student"])) for task in result["tasks"]), key=len)


def _simpler(shipped: dict[str, dict[str, Any]], student: str) -> str:
    "A sentence on the models without attention that score above the student, however that was trained."
    scores = {name: model["accuracy"]["value"] for name, model in shipped.items()}
    own = [name for name in scores if name.partition(",")[0] == student]
    simpler = [name for name in scores if name.startswith(_WITHOUT_ATTENTION) and name not in own]
    best = max(simpler, key=scores.__getitem__)
    if scores[best] <= max(scores[name] for name in own):
        return f"No simpler model scores above the best {student}."
    return (
        f"A simpler model scores higher: {best}, with {points(scores[best])} in {kilobytes(shipped[best]['bytes'])} kB."
    )


def _verdict(task: Result, student: str) -> str:
    shipped = _shipped(task, student)
    own, taught = shipped[student], shipped.get(f"{student}, distilled")
    others = {"TF-IDF": shipped[_BAG], task["teacher"]["name"]: shipped[task["teacher"]["name"]]}
    beside = [f"{name} {points(model['accuracy']['value'])}" for name, model in others.items()]
    if _name(task) in AUTHORS:
        beside.append(f"the authors' embbert {points(AUTHORS[_name(task)])}")
    distilled = f" and {points(taught['accuracy']['value'])} distilled" if taught else ""
    size = f"{kilobytes(own['bytes'])} kB of weights"
    if own["ship_bytes"]:
        size += f", or {kilobytes(own['ship_bytes'])} kB with its tokenizer,"
    return (
        f"On {_name(task)}, {student} in {size} scores {points(own['accuracy']['value'])} from "
        f"scratch{distilled}; {', '.join(beside)}. {_simpler(shipped, student)}"
    )


def _answer(result: dict[str, Any]) -> Html:
    tasks, student = result["tasks"], result["settings"]["student"]
    shipped = [_shipped(task, student) for task in tasks]
    rows: list[list[Any]] = []
    for name in _names(result):
        sizes = [models[name]["bytes"] for models in shipped if name in models]
        extremes = dict.fromkeys([kilobytes(min(sizes)), kilobytes(max(sizes))])
        scores = [with_interval(**models[name]["accuracy"]) if name in models else "" for models in shipped]
        rows.append([name, " to ".join(extremes), *scores])
    theirs = [points(AUTHORS[_name(task)]) if _name(task) in AUTHORS else "" for task in tasks]
    if any(theirs):
        rows.append(["the authors' embbert", "", *theirs])
    aside = "Every network is scored as int8, from its folder. Unless named otherwise, a tiny one is from scratch."
    scored = table(["accuracy (95% interval)", "weights (kB)", *map(_name, tasks)], rows)
    return join([*(headline(_verdict(task, student)) for task in tasks), scored, note(aside)])


def _against_bytes(task: Result, student: str, names: list[str]) -> Html:
    shipped = _shipped(task, student)

    def draw(axes: Axes) -> None:
        keys = []
        for name, model in shipped.items():
            style: dict[str, Any] = nth_look(names.index(name)) | {"linestyle": "none"}
            score = model["accuracy"]
            error_bars(
                axes,
                [model["bytes"] / 1e3],
                [score["value"]],
                [score["interval"]],
                Metric("accuracy"),
                elinewidth=0.7,
                **style,
            )
            keys.append(Line2D([], [], label=name, **style))
        if _name(task) in AUTHORS:
            axes.axhline(100 * AUTHORS[_name(task)], color="grey", linestyle="--")
            keys.append(Line2D([], [], label="the authors' embbert", color="grey", linestyle="--"))
        axes.set_title(_name(task))
        log_scale(axes, ticks="{x:,.0f}")
        axes.figure.legend(
            handles=keys, loc="outside lower center", ncols=3, fontsize=7.5, columnspacing=0.8, handletextpad=0.2
        )

    small = {name: model for name, model in shipped.items() if model["bytes"] < 1e6}
    best = max(small, key=lambda name: small[name]["accuracy"]["value"], default=None)
    caption = f"Under a megabyte, the highest score is that of {best}. " if best else ""
    return figure(draw, f"{caption}Bars are 95% intervals.", "weights (kB)", "accuracy (points)", height=4.3)


def _ways(task: Result) -> Html:
    rows = []
    header = ["int8", "against from scratch", "float", "epochs", "training (s)"]
    for row in task["ways"]["rows"]:
        int8, dense = (row["variants"][name]["accuracy"] for name in ("int8", "dense"))
        gain = Estimate(**row["gain"]) if row["gain"] else None
        effort = [f"{row['epochs']:g}", f"{row['seconds']:,.0f}"]
        rows.append([row["name"], with_interval(**int8), change_cell(gain), points(dense["value"]), *effort])
    scores = table([f"{_name(task)}, augment={task['ways']['augment']}", *header], rows)
    weights = task["ways"]["from_weights"]
    if not weights:
        return scores
    whole = _way(task, "pretrained")["gain"]
    gained = (
        f"On {_name(task)} pretraining changes the score by {points(whole['value'], True)} points "
        f"({span(whole['interval'], True)}). Against random weights with the same tokenizer, it is "
        f"{points(weights['value'], True)} ({span(weights['interval'], True)})."
    )
    return join([scores, tag("p", gained)])


def _training(result: dict[str, Any]) -> Html:
    settings, pretrained = result["settings"], result["pretrained"]
    how = (
        f"The distilled {settings['student']} learns from the teacher's predictions for the training rows and to "
        f"as many augmented copies of each as augment says; its time excludes the teacher's. Pretraining was by "
        f"masked words and next sentence, for {pretrained['config']['epochs']:g} epochs on "
        f"{pretrained['data']['rows']['train']:,} "
        f"rows of {pretrained['data']['name']}, in {pretrained['training']['seconds']:,.0f} s, to a perplexity of "
        f"{pretrained['variants']['dense']['metrics']['perplexity']:,.1f}. "
    )
    return join(
        [tag("p", how, " ".join(pretrained["notes"])), *(_ways(task) for task in result["tasks"] if task["ways"])]
    )


def _memory(task: Result) -> Html:
    rows = []
    for row in task["family"]:
        int8, dense = (row["variants"][name]["memory"] for name in ("int8", "dense"))
        sizes = [int8[key] for key in ("weights", "activations", "activations_measured", "total", "tokenizer")]
        rows.append([row["name"], f"{int8['tokens']:,}", *map(kilobytes, [*sizes, dense["total"]])])
    header = ["tokens", "weights", "activations", "measured", "together", "tokenizer", "together, in fp32"]
    aside = (
        "Activations are the most that is alive at once for one input of the longest length, counted from the graph, "
        "and measured in one pass. They are floats in int8 too, and attention's grow with the square of the length. "
        "The measurement does not see inside small-bert's fused attention."
    )
    return join([table([f"int8 on {_name(task)} (kB)", *header], rows), note(aside)])


def _method(result: dict[str, Any]) -> Html:
    tasks = result["tasks"]
    differences = (
        "The authors' figures are for embbert pretrained on BookCorpus. They split each data set at random, without a "
        "seed, and keep the run that is best on the test set; so their test rows are not ours. Here each model is one "
        "run with one seed, and its epoch is chosen on the validation set. Intervals resample rows, and "
        "leave out the noise of another seed."
    )
    splits = [
        f"{_name(task)}: trained on {task['data']['rows']['train']:,} rows, chosen on {task['data']['selected_on']}, "
        f"reported on {task['data']['rows'][task['data']['reported_on']]:,} {task['data']['reported_on']} rows. "
        + " ".join(task["notes"])
        for task in tasks
    ]
    effort = [
        [rows[0]["name"], *(f"{row['epochs']:g} in {row['seconds']:,.0f} s" for row in rows)]
        for rows in zip(*([*task["family"], *task["static"], task["teacher"]] for task in tasks), strict=True)
    ]
    parts = [tag("p", differences), bullets(splits), table(["epochs trained", *map(_name, tasks)], effort)]
    return join([*parts, how_to_repeat(f"{result['call']}.save()", result["environment"])])


def tiny_report(result: dict[str, Any], path: Path) -> Report:
    tasks, student = result["tasks"], result["settings"]["student"]
    sections = {
        "answer": _answer(result),
        "bytes": section(
            "Score against bytes", side_by_side(*(_against_bytes(task, student, _names(result)) for task in tasks))
        ),
        "ways": section("Three ways to train", _training(result)),
        "memory": section("Memory", _memory(tasks[0])),
        "repeat": section("Method, and how it differs from the authors'", _method(result)),
    }
    return Report("Tiny language models", sections, path)
