"""What the studies and their pages share."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from qresearch.config.errors import InputError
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


def one_each(settings: dict[str, Any], name: str, of: str) -> dict[Any, float]:
    """The value of the setting `name` for each value of the setting `of`."""
    values, keys = settings[name], settings[of]
    if len(values) not in (1, len(keys)):
        raise InputError(f"{name} has {len(values)} values. Give one, or one for each of the {len(keys)} {of}.")
    return dict(zip(keys, cycle(values), strict=False))


def median_and_range(values: Any, spell: Callable[[float], str]) -> Html:
    extremes = tag("small", f"({spell(min(values))} to {spell(max(values))})")
    return join([spell(statistics.median(values)), " ", extremes])
