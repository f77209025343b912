"""The scoreboard's report: for each task the winner, the other classifiers, and our Pareto front."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes

from qresearch.config.files import Result
from qresearch.report.front import pareto_front
from qresearch.report.page import Html, Report, bullets, headline, how_to_repeat, join, section, table, tag
from qresearch.report.style import (
    change_cell,
    figure,
    legend_above,
    megabytes,
    metric_name,
    nth_look,
    points,
    score_label,
    side_by_side,
    speed,
    times,
    with_interval,
)
from qresearch.results.scores import Estimate, Metric


def is_matched(rival: Result, models: list[Result]) -> bool:
    """Whether some model of our search is at least as accurate on the test set, and no larger."""
    return any(
        model["score"]["value"] >= rival["score"]["value"] and model["ship_bytes"] <= rival["ship_bytes"]
        for model in models
    )


def _gains(task: Result) -> tuple[float, float]:
    "A search without a winner leaves the baseline."
    winner = task["winner"] or task["baseline"] | {"speedup": 1}
    return task["baseline"]["ship_bytes"] / winner["ship_bytes"], winner["speedup"]


def _answer(tasks: list[Result], max_drop: float) -> Html:
    smaller, faster = zip(*map(_gains, tasks), strict=True)
    rivals = [(rival, task) for task in tasks for rival in task["rivals"].values() if "failed" not in rival]
    verdict = (
        f"With max_drop={max_drop:g}, the winners are {statistics.geometric_mean(smaller):,.0f} times smaller "
        "than their "
        f"baselines and {statistics.geometric_mean(faster):,.1f} times as fast (geometric means); at worst "
        f"{min(smaller):,.1f} "
        f"and {min(faster):,.1f} times. The budget held on the test set of "
        f"{sum(bool(task['winner']) and not task['winner']['misses'] for task in tasks)} of {len(tasks)} tasks. Of "
        f"{len(rivals)} rivals' models, {sum(is_matched(rival, task['models']) for rival, task in rivals)} are "
        "matched by one of "
        "ours that is no larger."
    )
    rows = []
    for task, *gains in zip(tasks, smaller, faster, strict=True):
        winner, base = task["winner"], points(task["baseline"]["score"]["value"])
        outcome = (
            [
                f"{winner['candidate']}, {winner['variant']}",
                change_cell(Estimate(**winner["difference"])),
                megabytes(winner["ship_bytes"]),
            ]
            if winner
            else ["none", "", ""]
        )
        spent = f"{task['baseline_seconds'] / 60:.1f} + {(task['seconds'] - task['baseline_seconds']) / 60:.1f}"
        rows.append([task["data"]["name"], base, *outcome, *map(times, gains), spent])
    header = [
        "task",
        "baseline",
        "winner",
        "against the baseline",
        "shipped (MB)",
        "smaller",
        "speed",
        "minutes: baseline + search",
    ]
    return join([headline(verdict), table(header, rows)])


def _task(task: Result) -> Html:
    rivals = {name: rival for name, rival in task["rivals"].items() if "failed" not in rival}
    named = {"baseline": task["baseline"] | {"seconds": task["baseline_seconds"]}}
    for model in task["models"]:
        if task["winner"] and all(model[key] == task["winner"][key] for key in ("candidate", "variant")):
            named["our winner"] = model | {"seconds": task["seconds"]}
    flags = pareto_front([(model["score"]["value"], -model["ship_bytes"]) for model in task["models"]])
    front = sorted(
        (model for model, flag in zip(task["models"], flags, strict=True) if flag),
        key=lambda model: model["ship_bytes"],
    )

    def draw(axes: Axes) -> None:
        sizes, scores = (
            [model["ship_bytes"] / 1e6 for model in front],
            [100 * model["score"]["value"] for model in front],
        )
        axes.plot(sizes, scores, ".-", color="grey", drawstyle="steps-post", label="our front")
        for index, (name, model) in enumerate((named | rivals).items()):
            axes.plot(
                model["ship_bytes"] / 1e6,
                100 * model["score"]["value"],
                linestyle="none",
                label=name,
                **nth_look(index),
            )
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,g}")
        legend_above(axes)

    matched = {name: "yes" if is_matched(rival, task["models"]) else "no" for name, rival in rivals.items()}
    rows = [
        [
            name,
            with_interval(**model["score"]),
            megabytes(model["ship_bytes"]),
            speed(model["examples_per_second"]),
            f"{model['seconds']:,.0f}",
        ]
        + [matched.get(name, "")]
        for name, model in (named | rivals).items()
    ]
    data = task["data"]
    caption = (
        f"On the {data['rows'][data['reported_on']]:,} {data['reported_on']} rows. The front is of all that the "
        "search made."
    )
    header = [
        "model",
        f"{metric_name(task['metric'])} (95% interval)",
        "shipped (MB)",
        "rows/s",
        "seconds to make",
        "matched",
    ]
    failed = [f"{name} failed: {rival['failed']}" for name, rival in task["rivals"].items() if "failed" in rival]
    return section(
        data["name"],
        side_by_side(figure(draw, caption, "shipped files (MB)", score_label(Metric(task["metric"])), 3.7)),
        table(header, rows),
        bullets(failed),
    )


def _holding(tasks: list[Result]) -> Html:
    def cells(rates: Result) -> list[str]:
        return [f"{rates['chose']:.0%}", f"{rates['held']:.0%}" if rates["chose"] else ""]

    rows = [[task["data"]["name"], *cells(task["holding"]["ours"]), *cells(task["holding"]["plain"])] for task in tasks]
    lead = (
        "The choice among each search's models was made 200 times on 300 rows, drawn from the validation and "
        "test sets, and judged "
        "on the rest of them. The plain rule takes the smallest model that keeps the budget on the drawn rows."
    )
    return join(
        [tag("p", lead), table(["task", "ours: chose one", "and it held", "plain: chose one", "and it held"], rows)]
    )


def scoreboard_report(result: Result, path: Path) -> Report:
    settings, tasks = result["settings"], result["tasks"]
    searched = (
        f"{settings['search_minutes']:g} minutes after its baseline"
        if settings["search_minutes"]
        else "its default time"
    )
    tuned = f"{settings['tuning_seconds']:g} seconds" if settings["tuning_seconds"] else "as long as our search"
    method = (
        f"Each search had {searched}, and one seed. fastText tuned itself for {tuned}, and was quantized to 20,000 "
        "features. TF-IDF has words and pairs of words, and a linear SVM. model2vec and SetFit start from the "
        "baseline's encoder; SetFit gets 1,600 pairs, and at most 10,000 rows. Speed is from text to label, on the "
        "CPU. Our seconds include the baseline's."
    )
    if settings["without"]:
        method += f" These rivals were not run: {', '.join(settings['without'])}."
    sections = {
        "answer": _answer(tasks, settings["max_drop"]),
        "tasks": join(map(_task, tasks)),
        "holding": section("Does the budget hold?", _holding(tasks)),
        "repeat": section("Method", tag("p", method), how_to_repeat(f"{result['call']}.save()", result["environment"])),
    }
    return Report("shrink beside its rivals", sections, path)
