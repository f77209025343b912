"""Render the published reports from the results in reports/results. It trains nothing.

    python -m reports.make [PATH ...]

Each PATH is stored there first: a scoreboard.json, or the folder of an outlier study, or of a run on RTE or WN18RR.
A report ends with the call that measures it again.
"""

import base64
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from qresearch.config.files import read_json, read_stored, write_json, write_text
from qresearch.report.page import Report, join, note, table, tag
from qresearch.report.run import run_report
from qresearch.report.shrink import shrink_report
from qresearch.results.run import RunResult
from qresearch.results.studies import ShrinkResult
from qresearch.runs.record import INPUTS, Run, open_run
from reports.tools import papers_page
from reports.tools.scoreboard_page import scoreboard_report, study_of

FOLDER = Path(__file__).parent
RESULTS = FOLDER / "results"
SCOREBOARD = RESULTS / "scoreboard.json"
RTE = RESULTS / "rte"
GRAPH = RESULTS / "graph/wn18rr"
EXAMPLE = "banking77"  # The scoreboard's task whose search for size is published whole.


def keep_run(run: Run, folder: Path) -> None:
    "Without the paths of the machine that made it, and with the texts of only the rows that it got wrong."
    result = read_stored(run.path / "result.json")
    result["data"]["source"] = result["data"]["name"]
    result["config"] |= {"out": None, "data": None}
    write_json(folder / "result.json", result)
    predictions = run.predictions()
    for row, *texts in zip(predictions, *read_json(run.path / INPUTS).values(), strict=True):
        if row["prediction"] != row["label"]:
            row["texts"] = texts
    write_json(folder / "predictions.json", predictions)


def keep(path: Path) -> None:
    if path.name == SCOREBOARD.name:
        shutil.copyfile(path, SCOREBOARD)
        return
    if (path / "outliers.json").is_file():
        papers_page.keep(path)
        return
    run = open_run(path)
    if run.record.data.name == GRAPH.name:
        papers_page.keep(path)
    elif run.record.data.name == RTE.name:
        keep_run(run, RTE)
    else:
        sys.exit(f"No published report shows a run on {run.record.data.name}.")


def example_study() -> ShrinkResult:
    (task,) = (task for task in read_json(SCOREBOARD)["tasks"] if task["name"] == EXAMPLE)
    return study_of(task, "size")


def rte_result() -> RunResult:
    return RunResult(**read_stored(RTE / "result.json"))


def _shrink() -> Report:
    report = shrink_report(example_study(), Path(f"runs/shrink-{EXAMPLE}/report.html"))
    origin = note(f"This is one of the scoreboard's searches. {read_json(SCOREBOARD).get('conditions', '')}")
    return replace(report, sections=report.sections | {"repeat": join([report["repeat"], origin])})


def _scoreboard() -> Report:
    return scoreboard_report(read_json(SCOREBOARD), FOLDER / "scoreboard.html")


def _rte() -> Report:
    return run_report(rte_result(), read_json(RTE / "predictions.json"), Path("runs/rte/report.html"))


def _graph() -> Report:
    return papers_page.graph_report(GRAPH)


def _outliers() -> Report:
    return papers_page.joined_outliers(sorted(RESULTS.glob("outliers/*.json")))


@dataclass(frozen=True)
class Published:
    about: str
    render: Callable[[], Report]


REPORTS = {
    "shrink": Published("One search: the smallest model within a point of MiniLM on Banking77", _shrink),
    "scoreboard": Published("What shrink finds for size and for speed, beside other small classifiers", _scoreboard),
    "rte": Published("One run with the defaults on RTE: dense and int8", _rte),
    "graph": Published("Knowledge-graph completion, with and without a language model", _graph),
    "outliers": Published("Outlier dimensions before and after fine-tuning", _outliers),
}


def index() -> Report:
    rows = [[tag("a", name, href=f"{name}.html"), published.about] for name, published in REPORTS.items()]
    lead = "Each is one self-contained page from real runs, and ends with the call that repeats it."
    sections = {"lead": tag("p", lead), "list": table(["report", "what it shows"], rows, "prose")}
    return Report("qresearch reports", sections, FOLDER / "index.html")


def rendered() -> dict[str, str]:
    "The text of each published file, by its name. The README shows shrink.svg, the plot of shrink.html."
    files = {f"{name}.html": published.render().html() for name, published in REPORTS.items()}
    (plot,) = re.findall(r'base64,([^"]*)', files["shrink.html"])
    return files | {"index.html": index().html(), "shrink.svg": base64.b64decode(plot).decode()}


if __name__ == "__main__":
    for given in sys.argv[1:]:
        keep(Path(given))
    for file, text in rendered().items():
        write_text(FOLDER / file, text)
        print(FOLDER / file)
