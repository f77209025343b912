"""The scoreboard's report, from its stored results alone.

    python -m reports.tools.scoreboard_page [runs/scoreboard/scoreboard.json]

renders the published pages from reports/results/scoreboard.json, after replacing that by the given file.
"""

import base64
import shutil
import statistics
import sys
from pathlib import Path

from qresearch.config.files import Result, read_json, write_text
from qresearch.report.alternatives import chosen_model, model_name
from qresearch.report.page import Html, Report, bullets, headline, how_to_repeat, join, note, section, table, tag
from qresearch.report.shrink import shrink_report
from qresearch.report.style import change_cell, megabytes, metric_name, speed, times, with_interval
from qresearch.results.studies import ShrinkResult
from reports.tools.resampling import PREFERENCES

REPORTS = Path(__file__).parents[1]
STORED = REPORTS / "results" / "scoreboard.json"
EXAMPLE = "banking77"  # The task whose search is published as shrink.html.


def is_matched(rival: Result, models: list[Result]) -> bool:
    """Whether some model of our search is at least as accurate on the test set, and no larger."""
    return any(
        model["score"]["value"] >= rival["score"]["value"] and model["ship_bytes"] <= rival["ship_bytes"]
        for model in models
    )


def _study(task: Result, preference: str) -> ShrinkResult:
    return ShrinkResult(**task["studies"][preference])


def _gains(study: ShrinkResult) -> tuple[float, float]:
    "Times smaller, and times as fast. A search without a winner leaves the baseline."
    winner = chosen_model(study)
    return (study.baseline.size / winner.size, winner.speedup) if winner else (1, 1)


def summary(result: Result) -> Result:
    "The headline figures, by preference."
    figures = {}
    for preference in PREFERENCES:
        studies = [_study(task, preference) for task in result["tasks"]]
        smaller, faster = zip(*map(_gains, studies), strict=True)
        held = [rates[preference]["ours"]["held"] for task in result["tasks"] for rates in task["holding"]]
        figures[preference] = {
            "smaller": {"median": statistics.median(smaller), "worst": min(smaller)},
            "faster": {"median": statistics.median(faster), "worst": min(faster)},
            "met_on_test": sum(study.winner is not None and not study.winner.misses for study in studies),
            "held_at_worst": min((share for share in held if share is not None), default=None),
        }
    return figures


def _winners(tasks: list[Result], preference: str) -> Html:
    rows = []
    for task in tasks:
        study = _study(task, preference)
        row: list[object] = [task["name"], "none"]
        if study.winner:
            change = change_cell(study.winner.difference)
            if study.winner.misses:
                change = join([change, " ", tag("b", "missed")])
            row = [task["name"], model_name(study.winner), change, *map(times, _gains(study))]
        rows.append(row)
    return table(["task", "winner", "change on the test set", "smaller", "speed"], rows, "prose")


def _verdict(result: Result) -> str:
    tasks, figures = result["tasks"], summary(result)
    by_size, by_speed = figures["size"], figures["speed"]
    budget = f"With max_drop={result['settings']['max_drop']:g}"
    held = (
        f"The budget held on the test set for {by_size['met_on_test']} of {len(tasks)} smallest models, and "
        f"{by_speed['met_on_test']} of {len(tasks)} fastest."
    )
    if len(tasks) == 1:
        return (
            f"{budget} on {tasks[0]['name']}, the only task of this run, the winner is "
            f"{by_size['smaller']['worst']:,.1f} times smaller than its baseline, and has "
            f"{times(by_size['faster']['worst'])} its speed. With prefer='speed' it has "
            f"{times(by_speed['faster']['worst'])} that speed. {held}"
        )
    return (
        f"{budget} on {len(tasks)} tasks, the median winner is {by_size['smaller']['median']:,.1f} times smaller than "
        f"its baseline, and the worst {by_size['smaller']['worst']:,.1f} times; the slowest has "
        f"{times(by_size['faster']['worst'])} its speed. With prefer='speed' the median has "
        f"{times(by_speed['faster']['median'])} that speed, and the worst {times(by_speed['faster']['worst'])}. {held}"
    )


def _answer(result: Result) -> Html:
    tasks = result["tasks"]
    commands = "qresearch shrink --task TASK --max-drop 1 --out STUDY\nqresearch export STUDY OUT\nqresearch serve OUT"
    return join(
        [
            headline(_verdict(result)),
            _winners(tasks, "size"),
            tag("p", "With prefer='speed':"),
            _winners(tasks, "speed"),
            note("Changes are in points, with their paired 95% intervals. To make and ship such a model:"),
            tag("pre", commands),
        ]
    )


def _task(task: Result) -> Html:
    studies = {"smallest": _study(task, "size"), "fastest": _study(task, "speed")}
    first = studies["smallest"]
    rows: list[list[object]] = []
    for name, study in studies.items():
        chosen = chosen_model(study)
        if study.winner and chosen:
            score = with_interval(**study.winner.score.to_dict())
            # A resumed search times the baseline anew, so only the ratio belongs beside the baseline's row.
            throughput = chosen.speedup * first.baseline.examples_per_second
            rows.append([f"our {name}", score, megabytes(chosen.size), speed(throughput)])
    score = with_interval(**first.baseline.score.to_dict())
    rows.append(["baseline", score, megabytes(first.baseline.size), speed(first.baseline.examples_per_second)])
    remarks = []
    for name, rival in task["rivals"].items():
        if "failed" in rival:
            remarks.append(f"{name} failed: {rival['failed']}")
            continue
        rows.append([name, with_interval(**rival["score"]), megabytes(rival["ship_bytes"])])
        rows[-1].append(speed(rival["examples_per_second"]))
        if not is_matched(rival, task["models"]):
            remarks.append(f"No model of our search is both as accurate as {name} and as small.")
    left = [attempt.name for attempt in first.tried if attempt.needs_seconds]
    if left:
        remarks.append(f"The search for the smallest had no time for {'; '.join(left)}.")
    baseline_minutes = (first.baseline_seconds or 0) / 60
    lead = (
        f"{first.model.name}, chosen on {first.data.validation_rows:,} validation rows and scored on "
        f"{first.data.test_rows:,} test rows. The baseline took {baseline_minutes:.1f} minutes, and the search "
        f"{first.seconds / 60 - baseline_minutes:.1f}."
    )
    header = ["model", metric_name(first.budget.metric), "MB", "rows/s"]
    return join([tag("h3", task["name"]), note(lead), table(header, rows, "prose"), bullets(remarks)])


def _holding(tasks: list[Result]) -> Html:
    def share(rates: Result) -> str:
        if not rates["chose"]:
            return "chose none"
        return f"{rates['held']:.0%}" + ("" if rates["chose"] == 1 else f" of the {rates['chose']:.0%} that chose")

    rows = []
    for task in tasks:
        for rates in task["holding"]:
            by_size, by_speed = rates["size"], rates["speed"]
            size = by_size["ours"]["median_cost"]
            smaller = times(_study(task, "size").baseline.size / size) if size else ""
            shares = [share(by_size["ours"]), share(by_speed["ours"]), share(by_size["plain"])]
            rows.append([task["name"], f"{rates['rows']:,}", *shares, smaller])
    lead = (
        f"The choice among each task's models was repeated {tasks[0]['holding'][0]['rounds']} times, on rows drawn "
        "from the validation and test sets, and judged on the rest of them. The table gives the share of those winners "
        "that kept the budget. The plain rule takes the smallest model that keeps it on the drawn rows."
    )
    header = ["task", "rows drawn", "smallest", "fastest", "plain rule", "median winner, smaller"]
    return join([tag("p", lead), table(header, rows, "prose")])


def _method(result: Result) -> str:
    settings = result["settings"]
    time_given = "its default time"
    if settings["minutes"]:
        time_given = f"{settings['minutes']:g} minutes, the baseline included,"
    tuned = f"{settings['tuning_seconds']:g} seconds" if settings["tuning_seconds"] else "as long as our search"
    of_rivals = {
        "tfidf": "TF-IDF has words and pairs of words, and a linear SVM.",
        "fasttext": f"fastText tuned itself for {tuned}, and was quantized to 20,000 features.",
        "model2vec": "model2vec starts from the baseline's encoder.",
        "setfit": "SetFit starts from that encoder too, and gets 1,600 pairs from at most 10,000 rows.",
    }
    sentences = [
        f"Each search had {time_given} and one seed. The search for speed reused the runs of that for size.",
        "Sizes count all of a model's files. Speed is from text to label, on the CPU and on the validation set.",
        *(of_rivals[name] for name in settings["rivals"]),
    ]
    if settings["without"]:
        sentences.append(f"These were not run: {', '.join(settings['without'])}.")
    return " ".join([*sentences, result.get("conditions", "")])


def scoreboard_report(result: Result, path: Path) -> Report:
    tasks = result["tasks"]
    repeat = how_to_repeat(f"{result['call']}.save()", result["environment"])
    sections = {
        "answer": _answer(result),
        "holding": section("Does the budget hold?", _holding(tasks)),
        "tasks": section("Beside other classifiers", *map(_task, tasks)),
        "repeat": section("Method", tag("p", _method(result)), repeat),
    }
    return Report("The scoreboard of shrink", sections, path)


def publish() -> None:
    "Render scoreboard.html, the example's shrink.html, and its plot as shrink.svg."
    result = read_json(STORED)
    print(scoreboard_report(result, REPORTS / "scoreboard.html").save())
    (example,) = (task for task in result["tasks"] if task["name"] == EXAMPLE)
    report = shrink_report(_study(example, "size"), Path(f"runs/shrink-{EXAMPLE}/report.html"))
    print(report.save(REPORTS / "shrink.html"))
    plot = report["models"].partition("base64,")[2].partition('"')[0]
    write_text(REPORTS / "shrink.svg", base64.b64decode(plot).decode())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        STORED.parent.mkdir(exist_ok=True)
        shutil.copyfile(sys.argv[1], STORED)
    publish()
