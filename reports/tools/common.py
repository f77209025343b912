"""What the studies and their pages share."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from qresearch.report.page import Html, Report, join, tag
from qresearch.runs.record import Run
from qresearch.runs.request import make_request
from qresearch.runs.runner import run_request
from qresearch.studies.settings import call_of


def run_under(folder: Path, task: str, parameters: dict[str, Any]) -> Run:
    """The run gets a folder of its own under `folder`. One that has finished there is reused."""
    return run_request(replace(make_request(task, parameters), runs=folder))


def repeating_call(study: Callable[..., Report], parameters: dict[str, Any]) -> str:
    """The Python that repeats `study`, in the root of a clone."""
    call = call_of(study.__name__, parameters).removeprefix("qr.")
    return f"from {study.__module__} import {study.__name__}\n\n{call}"


def median_and_range(values: Any, spell: Callable[[float], str]) -> Html:
    extremes = tag("small", f"({spell(min(values))} to {spell(max(values))})")
    return join([spell(statistics.median(values)), " ", extremes])
