"""The scoreboard's report, from its results alone."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from qresearch.config.files import Result
from qresearch.report.alternatives import chosen_model, model_name
from qresearch.report.glossary import glossary
from qresearch.report.page import Html, Report, bullets, headline, how_to_repeat, join, note, section, table, tag
from qresearch.report.style import change_cell, megabytes, metric_name, score_cell, speed, times, with_interval
from qresearch.results.studies import CandidateModel, ShrinkResult
from reports.tools.resampling import PREFERENCES


def is_matched(rival: Result, models: list[Result]) -> bool:
    """Whether some model of our search is at least as accurate on the test set, and no larger."""
    return any(
        model["score"]["value"] >= rival["score"]["value"] and model["ship_bytes"] <= rival["ship_bytes"]
        for model in models
    )


def study_of(task: Result, preference: str) -> ShrinkResult:
    return ShrinkResult(**task["studies"][preference])


@dataclass(frozen=True)
class Outcome:
    "What a search found. One without a `winner` leaves the baseline."

    winner: CandidateModel | None
    size: int
    smaller: float
    faster: float

    @property
    def folder(self) -> Path | None:
        return Path(self.winner.run, self.winner.variant) if self.winner else None

    @property
    def held(self) -> bool:
        "Whether there is a winner, and it kept the budget on the test set."
        return self.winner is not None and not self.winner.misses


def outcome(task: Result, preference: str) -> Outcome:
    study = study_of(task, preference)
    chosen = chosen_model(study)
    if chosen is None:
        return Outcome(None, study.baseline.size, 1, 1)
    # The search for speed may have timed a model again. It keeps the speed that the search for size gave it.
    for earlier in study_of(task, "size").models:
        if (earlier.run, earlier.variant) == (chosen.run, chosen.variant):
            chosen = earlier
    return Outcome(study.winner, chosen.size, study.baseline.size / chosen.size, chosen.speedup)


def summary(result: Result) -> Result:
    "The headline figures, by preference. A winner that missed the budget on the test set is left out of the gains."
    figures = {}
    for preference in PREFERENCES:
        outcomes = [outcome(task, preference) for task in result["tasks"]]
        counted = [each for each in outcomes if each.held or each.winner is None] or outcomes
        smaller = [each.smaller for each in counted]
        faster = [each.faster for each in counted]
        held = [rates[preference]["ours"]["held"] for task in result["tasks"] for rates in task["holding"]]
        figures[preference] = {
            "smaller": {"median": statistics.median(smaller), "worst": min(smaller)},
            "faster": {"median": statistics.median(faster), "worst": min(faster)},
            "met_on_test": sum(each.held for each in outcomes),
            "held_at_worst": min((share for share in held if share is not None), default=None),
        }
    return figures


def _verdict(result: Result) -> str:
    tasks, figures = result["tasks"], summary(result)
    smaller, faster = figures["size"]["smaller"], figures["speed"]["faster"]
    max_drop = result["settings"]["max_drop"]
    budget = f"Allowed to lose {max_drop:g} {'point' if max_drop == 1 else 'points'}"
    if len(tasks) == 1:
        gains = (
            f"{budget} on {tasks[0]['name']}, the only task measured, shrink makes a model {times(smaller['worst'])} "
            f"smaller than its baseline, or one {times(faster['worst'])} as fast."
        )
    else:
        gains = (
            f"{budget} on {len(tasks)} tasks, shrink makes a model {times(smaller['median'])} smaller than its "
            f"baseline at the median, and {times(smaller['worst'])} at worst. Asked for speed, it makes one "
            f"{times(faster['median'])} as fast at the median, and {times(faster['worst'])} at worst."
        )
    held = figures["size"]["met_on_test"] + figures["speed"]["met_on_test"]
    searches = len(PREFERENCES) * len(tasks)
    verdict = f"{gains} On the test sets, the budget held in {held} of the {searches} searches."
    return f"{verdict} Those figures leave out the winners that missed it." if 0 < held < searches else verdict


def _winners(tasks: list[Result], preference: str, heading: str) -> Html:
    rows = []
    for task in tasks:
        best = outcome(task, preference)
        name, change = "none met the budget", Html()
        if best.winner:
            name, change = model_name(best.winner), change_cell(best.winner.difference)
        if best.winner and not best.held:
            change = join([change, " ", tag("b", "missed")])
        rows.append([task["name"], name, change, times(best.smaller), times(best.faster)])
    return table(["task", heading, "change in score", "smaller", "speed"], rows, "prose")


def _answer(result: Result) -> Html:
    tasks = result["tasks"]
    winners = [outcome(task, preference).winner for task in tasks for preference in PREFERENCES]
    commands = [
        f"qresearch shrink --task reviews.csv --max-drop {result['settings']['max_drop']:g}",
        "qresearch export runs/shrink-reviews shipped",
        "qresearch serve shipped",
    ]
    method = (
        "All figures are against the baseline. Changes are in points on the test set, with their paired 95% intervals. "
        "Sizes count all of a model's files. Speed is throughput from text to label, on the CPU."
    )
    return join(
        [
            headline(_verdict(result)),
            _winners(tasks, "size", "smallest model"),
            tag("p", "To make such a model from your own file, export it and serve it:"),
            tag("pre", "\n".join(commands)),
            tag("p", "With ", tag("code", "--prefer speed"), ", the fastest model within the budget wins:"),
            _winners(tasks, "speed", "fastest model"),
            note(method),
            glossary(["baseline", *(model_name(winner) for winner in winners if winner)]),
        ]
    )


def _our_rows(task: Result) -> list[list[object]]:
    smallest, fastest = outcome(task, "size"), outcome(task, "speed")
    outcomes = {"our smallest": smallest, "our fastest": fastest}
    if smallest.folder == fastest.folder:
        outcomes = {"our smallest and fastest": smallest}
    return [
        [tag("b", name), score_cell(best.winner.score), megabytes(best.size), times(best.faster)]
        for name, best in outcomes.items()
        if best.winner
    ]


def _task(task: Result) -> Html:
    study = study_of(task, "size")
    baseline = study.baseline
    rows = [*_our_rows(task), ["baseline", score_cell(baseline.score), megabytes(baseline.size), times(1)]]
    remarks = []
    for name, rival in task["rivals"].items():
        if "failed" in rival:
            remarks.append(f"{name} failed: {rival['failed']}")
            continue
        speedup = rival["examples_per_second"] / baseline.examples_per_second
        rows.append([name, with_interval(**rival["score"]), megabytes(rival["ship_bytes"]), times(speedup)])
        if not is_matched(rival, task["models"]):
            remarks.append(f"No model of our search is both as accurate as {name} and as small.")
    baseline_minutes = (study.baseline_seconds or 0) / 60
    method = (
        f"The baseline is {study.model.name.rpartition('/')[2]}, at {speed(baseline.examples_per_second)} rows/s. It "
        f"took {baseline_minutes:.0f} min, and the search for size {study.seconds / 60 - baseline_minutes:.0f} min. "
        f"There are {study.data.validation_rows:,} validation rows and {study.data.test_rows:,} test rows."
    )
    if study.asked and study.asked.get("minutes"):
        method += f" It was given minutes={study.asked['minutes']:g}, the baseline included."
    left = sum(bool(attempt.needs_seconds) for attempt in study.tried)
    if left:
        method += f" The search had no time for {left} of its candidates."
    header = ["model", metric_name(study.budget.metric), "MB", "speed"]
    return tag("div", tag("h3", task["name"]), table(header, rows), bullets(remarks), note(method))


def _holding(tasks: list[Result]) -> Html:
    def share(rates: Result) -> str:
        if not rates["chose"]:
            return "chose none"
        return f"{rates['held']:.0%}" + ("" if rates["chose"] == 1 else f" of the {rates['chose']:.0%} that chose")

    rows = []
    for task in tasks:
        for rates in task["holding"]:
            shares = [rates["size"]["ours"], rates["speed"]["ours"], rates["size"]["plain"]]
            rows.append([task["name"], f"{rates['rows']:,}", *map(share, shares)])
    lead = (
        "A winner can meet the budget by luck. To see how often, the choice among each task's models was repeated "
        f"{tasks[0]['holding'][0]['rounds']} times on rows drawn from the validation and test sets, and judged on the "
        "other rows. This is the share of those winners that kept the budget. The last column shows what happens "
        "without shrink's allowance for noise."
    )
    return join([tag("p", lead), table(["task", "rows drawn", "smallest", "fastest", "smallest, no allowance"], rows)])


def _method(result: Result) -> str:
    settings = result["settings"]
    tuned = f"{settings['tuning_seconds']:g} seconds" if settings["tuning_seconds"] else "as long as our search"
    of_rivals = {
        "tfidf": "TF-IDF has words and pairs of words, and a linear SVM.",
        "fasttext": f"fastText tuned itself for {tuned}, and was quantized to 20,000 features.",
        "model2vec": "model2vec starts from the baseline's encoder.",
        "setfit": "SetFit starts from that encoder too, and gets 1,600 pairs from at most 10,000 rows.",
    }
    sentences = [
        "Each search had one seed, and its default time unless its task says otherwise.",
        "The search for speed reused the runs of that for size.",
        "Models were chosen and timed on the validation set.",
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
        "tasks": section("Beside other classifiers", tag("div", *map(_task, tasks), class_="figures")),
        "holding": section("Does the budget hold?", _holding(tasks)),
        "repeat": section("Method", tag("p", _method(result)), repeat),
    }
    return Report("The scoreboard of shrink", sections, path)
