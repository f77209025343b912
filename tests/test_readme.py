"""The README's figures and the output that it shows, against the results in reports/results."""

import io
import re
import shlex
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

from conftest import ROOT

from qresearch.cli.flags import parse_command
from qresearch.cli.main import main
from qresearch.config.files import read_json, write_json
from qresearch.report.style import points
from qresearch.serving.http.settings import Settings
from qresearch.studies.shrink import Shrunk
from reports import make
from reports.tools.scoreboard_page import summary

README = (ROOT / "README.md").read_text(encoding="utf-8")
NO_FIGURES = ("Python 3.11",)


def phrases():
    """Each figure in the words around it, so that it cannot stand in another's place."""
    results = read_json(make.SCOREBOARD)
    scoreboard = summary(results)
    smaller, faster = scoreboard["size"]["smaller"], scoreboard["speed"]["faster"]
    dense, int8 = (make.rte_result().variants[name] for name in ("dense", "int8"))
    return [
        f"{smaller['median']:.1f} times smaller at the median, and {smaller['worst']:.1f} at worst",
        f"{faster['median']:.1f} times as fast, and {faster['worst']:.1f} at worst",
        f"the {scoreboard['size']['met_on_test']} of {len(results['tasks'])} tasks",
        f"score {points(dense.metrics['accuracy'])} on RTE",
        f"`int8` scores {points(int8.metrics['accuracy'])} at {int8.size / dense.size:.0%} of the size",
    ]


def faults(readme):
    """The phrases that its prose lacks, and the numbers that no phrase has. It is read up to the limits."""
    prose = re.sub(r"```.*?```|^    [^\n]*|\]\([^)]*\)", "", readme.partition("## Limits")[0], flags=re.M | re.S)
    prose, missing = " ".join(prose.split()), []
    for phrase in (*phrases(), *NO_FIGURES):
        prose, count = re.subn(rf"(?<![\d.,]){re.escape(phrase)}(?!\.?\d)", "", prose)
        if not count:
            missing.append(phrase)
    return missing, re.findall(r"(?<![\w.-])\d+(?:[.,]\d+)*", prose)


def test_each_figure_is_its_own_entry_in_the_stored_results():
    assert faults(README) == ([], [])


def test_the_check_notices_a_figure_that_stands_for_another():
    assert faults(README.replace(phrases()[0], f"9{phrases()[0]}"))[0] == phrases()[:1]
    assert faults(f"It is 39 times smaller.\n{README}") == ([], ["39"])


def session():
    """For each command of the README's terminal session, its arguments and the output that is shown."""
    (block,) = re.findall(r"```console\n(.*?)```", README, re.DOTALL)
    steps = {}
    for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        line, _, output = step.partition("\n")
        _, *arguments = shlex.split(line, comments=True)
        steps[arguments[0]] = (arguments, output)
    return steps


def assert_shows(shown, printed):
    """Lines may be broken elsewhere, and … stands for what is left out."""
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("…"))
    assert shown.strip("… \n") and re.fullmatch(pattern, " ".join(printed.split())), f"It prints:\n{printed}"


def test_the_shown_output_of_shrink_is_that_of_the_stored_search():
    arguments, shown = session()["shrink"]
    study, (_, flags) = make.example_study(), parse_command(arguments)
    assert set(flags) <= {"task", "max_drop", "minutes"} and Path(flags["task"]).stem == study.data.name
    assert float(flags["max_drop"]) == study.budget.max_drop
    folder = Path(f"runs/shrink-{study.data.name}")
    write_json(folder / "study.json", study.to_dict())
    with patch("qresearch.studies.shrink.shrunk.say") as say:
        Shrunk(folder, study.to_dict()).announce()
    lines = ["Its progress comes first.", *(call.args[0] for call in say.call_args_list), str(folder / "report.html")]
    assert_shows(shown, "\n".join(lines))


def output_of(arguments):
    """Not by capsys: uvicorn closes all log handlers, and absl's would then close pytest's own stderr."""
    with redirect_stdout(io.StringIO()) as printed:
        assert main(arguments) == 0
    return printed.getvalue()


def test_the_shown_export_and_serve_run_and_print_that():
    """A stored sample stands in for the search's models."""
    shutil.copytree(ROOT / "tests/stored/format-2/shrink", f"runs/shrink-{make.EXAMPLE}")
    arguments, shown = session()["export"]
    assert_shows(shown, output_of(arguments))
    arguments, shown = session()["serve"]
    with patch("uvicorn.Server.run"), patch("signal.signal"):
        printed = output_of([*arguments, "--port", "0"])
    assert_shows(shown, re.sub(r":\d+$", f":{Settings().port}", printed))
