"""graph.html and outliers.html, from the results under reports/results."""

import json
from dataclasses import replace
from pathlib import Path

from qresearch.config.files import read_json, read_stored, write_json, write_text
from qresearch.objectives.kg.report import RERANKER, WITH_RULE, WITHOUT_VECTORS
from qresearch.report.outliers import outliers_report
from qresearch.report.page import Html, Report, headline, join, note, on_demand, section, table, tag
from qresearch.report.run import run_report
from qresearch.report.style import change_cell, points, score_cell, span
from qresearch.results.run import RunResult, read_result
from qresearch.results.scores import Estimate
from qresearch.runs.record import open_run

REPORTS = Path(__file__).parents[1]
RESULTS = REPORTS / "results"
SAMPLES = (
    "The tasks here are samples of GLUE's, with both classes equally common. The test rows are from GLUE's dev sets, "
    "and both seeds train on the same rows. This writes the samples:"
)


def keep(folder: Path, results: Path = RESULTS) -> None:
    """Store an outlier study, or a run on a graph, without the paths of the machine that made it."""
    if (folder / "outliers.json").is_file():
        study = read_stored(folder / "outliers.json")
        for each in study["models"]:
            each["data"]["source"] = each["task"]
        write_text(results / "outliers" / f"{folder.name}.json", json.dumps(study) + "\n")  # Indented, it doubles.
        return
    run, result = open_run(folder), read_stored(folder / "result.json")
    task = result["data"]["name"]
    result["data"]["source"] = task
    result["config"] |= {"out": None, "data": None}
    write_json(results / "graph" / task / "result.json", result)
    write_json(results / "graph" / task / "ranks.json", {"ranks": [row["rank"] for row in run.predictions()]})


def gain_over(result: RunResult, reference: str) -> Estimate:
    difference = result.references[reference].difference
    assert difference
    return -difference


def in_words(gain: Estimate) -> str:
    return f"{points(gain.value, signed=True)} points, paired 95% interval {span(gain.interval or (), signed=True)}"


def graph_verdict(result: RunResult) -> str:
    """Its first sentence says whether the language model beats the best ranking that has none."""
    scores = {name: result.references[name].metrics["mrr"] for name in (RERANKER, WITH_RULE)}
    rival = max(scores, key=scores.__getitem__)
    gain = gain_over(result, rival)
    if gain.interval and gain.interval[0] > 0:
        outcome = "beats"
    else:
        outcome = "does not clearly beat" if gain.value > 0 else "does not beat"
    ours = result.measured[result.reference].metrics["mrr"]
    text = (
        f"On {result.data.name.upper()} the language model {outcome} {'the ' if rival == RERANKER else ''}{rival}: "
        f"filtered MRR {points(ours)} against {points(scores[rival])} on {result.data.test_rows:,} test queries "
        f"({in_words(gain)})."
    )
    if rival == RERANKER:
        text += (
            f" Against {WITH_RULE} it has {in_words(gain_over(result, WITH_RULE))}; "
            f"{points(scores[RERANKER] - scores[WITH_RULE])} of those points need no language model."
        )
    return text


def graph_table(result: RunResult) -> Html:
    assert result.before
    metric = result.main_metric
    labels = {WITH_RULE: WITH_RULE, RERANKER: RERANKER, WITHOUT_VECTORS: f"ours, {WITHOUT_VECTORS}"}
    rows = [[result.before.name, score_cell(result.before.score(metric)), change_cell(result.before.gain)]]
    for name, label in labels.items():
        rows.append([label, score_cell(result.references[name].score(metric)), change_cell(gain_over(result, name))])
    rows.append([tag("b", "ours"), score_cell(result.measured[result.reference].score(metric))])
    return table(["ranking", "MRR (95% interval)", "ours minus this"], rows)


def graph_report(folder: Path) -> Report:
    """Its `ranks.json` may have the `conditions` of the run, in words."""
    result, stored = read_result(folder), read_json(folder / "ranks.json")
    assert result
    report = run_report(result, [{"rank": rank} for rank in stored["ranks"]], Path("runs", folder.name, "report.html"))
    method = (
        f"Ours is {result.model.name}, trained by {result.config['method']} for {result.training.steps:,} steps to "
        f"reorder up to {result.config['candidates']} of the reranker's candidates. Without the graph's vectors it "
        "is the same model, with those left out of its prompt. The intervals leave out the noise of another seed. "
        f"{stored.get('conditions', '')}"
    )
    details = on_demand("The run's files, learning and data", report["answer"], report["learning"], report["data"])
    sections = {
        "answer": join([headline(graph_verdict(result)), graph_table(result), note(method)]),
        "evidence": join([report["answers"], details]),
        "repeat": report["repeat"],
    }
    return Report("Knowledge-graph completion", sections, REPORTS / "graph.html")


def joined_outliers(files: list[Path]) -> Report:
    studies = [read_stored(file) for file in files]
    models = [model for study in studies for model in study["models"]]
    calls = ".report().save()\n".join(study["call"] for study in studies)
    report = outliers_report(studies[0] | {"models": models, "call": calls}, REPORTS / "outliers.html")
    samples = section("The samples", tag("p", SAMPLES), tag("pre", "python -m reports.tools.glue_samples"))
    return replace(report, sections=report.sections | {"repeat": join([samples, report["repeat"]])})
