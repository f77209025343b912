"""graph.html and outliers.html, from the results under reports/results.

    python -m reports.tools.papers_page [FOLDER ...]

Each folder is a finished run on a graph, or an outlier study. Its results replace the stored ones of that name.
"""

import sys
from pathlib import Path

from qresearch.config.files import read_json, read_stored, write_json
from qresearch.report.outliers import outliers_report
from qresearch.report.page import Report, section
from qresearch.report.run import run_report
from qresearch.results.run import read_result
from qresearch.runs.record import open_run

REPORTS = Path(__file__).parents[1]
RESULTS = REPORTS / "results"


def keep(folder: Path, results: Path = RESULTS) -> None:
    """Without the paths of the machine that made them."""
    if (folder / "outliers.json").is_file():
        study = read_stored(folder / "outliers.json")
        for each in study["models"]:
            each["data"]["source"] = each["task"]
        write_json(results / "outliers" / f"{folder.name}.json", study)
        return
    run, result = open_run(folder), read_stored(folder / "result.json")
    task = result["data"]["name"]
    result["data"]["source"] = task
    result["config"] |= {"out": None, "data": None}
    write_json(results / "graph" / task / "result.json", result)
    write_json(results / "graph" / task / "ranks.json", {"ranks": [row["rank"] for row in run.predictions()]})


def graph_report(folders: list[Path]) -> Report:
    sections = {}
    for folder in folders:
        task, result = folder.name, read_result(folder)
        assert result
        predictions = [{"rank": rank} for rank in read_json(folder / "ranks.json")["ranks"]]
        report = run_report(result, predictions, Path("runs", task, "report.html"))
        sections[task] = section(report.title, *(report[name] for name in ("answer", "answers", "learning", "data")))
        sections[f"repeat {task}"] = report["repeat"]
    return Report("Knowledge-graph completion", sections, REPORTS / "graph.html")


def joined_outliers(files: list[Path]) -> Report:
    studies = [read_stored(file) for file in files]
    models = [model for study in studies for model in study["models"]]
    calls = ".report().save()\n".join(study["call"] for study in studies)
    return outliers_report(studies[0] | {"models": models, "call": calls}, REPORTS / "outliers.html")


if __name__ == "__main__":
    for given in sys.argv[1:]:
        keep(Path(given))
    graphs = sorted(RESULTS.glob("graph/*"), reverse=True)
    if graphs:
        print(graph_report(graphs).save())
    stored = sorted(RESULTS.glob("outliers/*.json"))
    if stored:
        print(joined_outliers(stored).save())
