"""The benchmark's report: throughput, memory and scores beside those of other libraries."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from qresearch.config.files import Result
from qresearch.objectives.metrics import over_seeds
from qresearch.report.page import Html, Report, headline, how_to_repeat, join, section, table, tag
from qresearch.report.style import (
    PALETTE,
    figure,
    metric_name,
    points,
    side_by_side,
    span,
    times,
    with_interval,
)
from reports.tools.common import median_and_range


def ratios(race: Result, peer: str) -> np.ndarray:
    """Our throughput over the peer's. Each ratio is taken within a round, where both met the same machine."""
    return np.array(race["contenders"]["qresearch"]["speeds"]) / race["contenders"][peer]["speeds"]


def _peers(race: Result) -> list[str]:
    return [name for name in race["contenders"] if name != "qresearch"]


def _title(race: Result) -> str:
    return f"{race['work']}, {race['task']}, {race['model']}"


def _against_fastest(race: Result) -> float:
    return min(float(np.median(ratios(race, peer))) for peer in _peers(race) if not peer.startswith("our "))


def _answer(races: list[Result]) -> Html:
    def reach(work: str) -> str:
        medians = [_against_fastest(race) for race in races if race["work"] == work]
        return " to ".join(dict.fromkeys([times(min(medians)), times(max(medians))]))

    def row(race: Result, peer: str) -> list[str]:
        ours, theirs = (race["contenders"][name]["peak_bytes"] for name in ("qresearch", peer))
        return [_title(race), peer, median_and_range(ratios(race, peer), times), times(ours / theirs)]

    works = dict.fromkeys(race["work"] for race in races)
    rows = [row(race, peer) for race in races for peer in _peers(race)]
    verdict = " ".join(f"In {work}, our speed is {reach(work)} that of the fastest peer." for work in works)
    return join([headline(verdict), table(["work", "against", "our speed: median (range)", "our peak memory"], rows)])


def _race_figure(race: Result, races: list[Result]) -> Html:
    def draw(axes: Axes) -> None:
        for index, entry in enumerate(race["contenders"].values()):
            axes.barh(index, np.median(entry["speeds"]), color=PALETTE[index])
            axes.plot(entry["speeds"], [index] * len(entry["speeds"]), "k.")
        axes.set_yticks(range(len(race["contenders"])), race["contenders"])
        axes.invert_yaxis()

    ours = race["contenders"]["qresearch"]
    if not ours["flops_per_row"]:
        caption = f"In {_title(race)}, a row takes us {1000 / np.median(ours['speeds']):.1f} ms."
        return figure(draw, caption, "rows/s (bar: median, dots: rounds)", "contender", height=2)
    rate = np.median(ours["speeds"]) * ours["flops_per_row"]
    # The ceiling is measured before each race; a reading taken in a slow moment would flatter us.
    ceiling = max(other["ceiling"] for other in races if other["precision"] == race["precision"])
    caption = (
        f"In {_title(race)}, our matmuls average {rate / 1e9:,.0f} GFLOP/s, {rate / ceiling:.0%} of the "
        f"{race['precision']} ceiling of {ceiling / 1e9:,.0f}."
    )
    return figure(draw, caption, "rows/s (bar: median, dots: rounds)", "contender", height=2)


def _details(races: list[Result]) -> Html:
    rows = [
        [
            _title(race),
            name,
            median_and_range(entry["speeds"], "{:,.1f}".format),
            f"{1000 / np.median(entry['speeds']):.1f}",
            f"{entry['peak_bytes'] / 1e6:,.0f}",
        ]
        for race in races
        for name, entry in race["contenders"].items()
    ]
    figures = side_by_side(*(_race_figure(race, races) for race in races))
    return join([figures, table(["work", "contender", "rows/s: median (range)", "ms a row", "peak MB"], rows)])


def _scores(scores: list[dict[str, Any]]) -> Html:
    """Seeds differ far more than rows do, so the two sides are compared by Student's interval over the seeds."""
    rows, sentences = [], []
    for entry in scores:
        ours, stock = (np.array([seed[name] for seed in entry["seeds"]]) for name in ("qresearch", "stock"))
        each = [
            join([points(values.mean()), " ", tag("small", f"({', '.join(map(points, values))})")])
            for values in (ours, stock)
        ]
        change, interval = over_seeds((ours - stock).tolist()).values()
        gained = with_interval(change, interval, True) if interval else points(change, True)
        rows.append(
            [f"{entry['task']} {metric_name(entry['metric'])}, {entry['model']}", f"{entry['epochs']:g}", *each, gained]
        )
        if interval:
            sentences.append(
                f"On {entry['task']} the difference is {'within' if interval[0] <= 0 <= interval[1] else 'beyond'} "
                f"the noise of {len(ours)} seeds ({span(interval, True)} points)."
            )
    header = ["score", "epochs", "qresearch: mean (seeds)", "stock Trainer: mean (seeds)", "difference (seeds' noise)"]
    same = "Both paths train on the same rows with the same settings, and keep their best epoch."
    return join([tag("p", " ".join([same, *sentences])), table(header, rows)]) if rows else Html()


def _graphs(architectures: Result) -> Html:
    rows = [
        [
            name,
            *(
                median_and_range(np.divide(graphs["hand-written"], graphs["traced"]), times)
                for graphs in works.values()
            ),
        ]
        for name, works in architectures.items()
    ]
    lead = "The speed of our hand-written int8 graph over that of the traced one, at MiniLM's size with random weights."
    return join([tag("p", lead), table(["architecture", "many rows", "one row"], rows)]) if rows else Html()


def benchmark_report(result: dict[str, Any], path: Path) -> Report:
    settings = result["settings"]
    method = (
        "Classifiers get batches of 32 and at most 128 tokens, chat batches of 4 whole conversations. "
        "Each contender has its own process, and they take turns: "
        f"one round to warm up, then {settings['rounds']}. "
        f"A training round is {settings['steps']} optimizer steps on rows typical of the training set; "
        f"a prediction round is up to {80 * settings['steps']} test rows, tokenization included, "
        "or a quarter of those, one call for each. "
        "The other runtimes get the same weights, the tokenizer without transformers, "
        "batches of about 256 tokens sorted by length, and for many rows a batch on each core. ONNX Runtime has its "
        "transformer optimizer and quantize_dynamic, and OpenVINO's int8 is NNCF's, calibrated on 300 training rows. A "
        "runtime that is not installed is excluded. The padded Trainer pads to 128 in fp32. The "
        "Trainer at its best groups by length and trains at our precision; so does the Trainer with peft, on a 4-bit "
        "base, and like us without gradient checkpointing. All use fused AdamW. Peak memory is the "
        "whole process's, libraries included. The ceiling is the machine's best rate on one large matmul."
    )
    sections = {
        "answer": _answer(result["races"]) if result["races"] else Html(),
        "speed": section("Speed and memory", _details(result["races"]) if result["races"] else Html()),
        "graphs": section("Hand-written graphs", _graphs(result.get("graphs", {}))),
        "scores": section("The same scores", _scores(result["scores"])),
        "repeat": section("Method", tag("p", method), how_to_repeat(f"{result['call']}.save()", result["environment"])),
    }
    return Report("qresearch beside its peers", sections, path)
