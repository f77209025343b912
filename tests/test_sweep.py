"""Sweeps, and comparisons of runs that exist."""

import gc
import shutil
import time
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote

import kills
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from helpers import assert_same_weights, counting_steps
from scipy import stats
from transformers import PreTrainedModel

import qresearch as qr
from qresearch.cli.main import main
from qresearch.objectives.metrics import mean_with_interval
from qresearch.runs.record import right_rows
from qresearch.studies.summary import summarize

pytestmark = pytest.mark.slow


def soup(study):
    return BeautifulSoup((study.path / "report.html").read_text(), "html.parser")


@pytest.fixture(scope="module")
def short(quick):
    return quick | {"epochs": 0.8}


@pytest.fixture(scope="module")
def swept(short, tmp_path_factory):
    """Six cells from two trainings of eight steps; and the call."""
    call = short | {"sparsity": [0, 0.5, 0.9], "pruning": "magnitude", "seed": "0,1", "quantize": ["nf4"]}
    with counting_steps() as steps:
        study = qr.sweep(**(call := call | {"out": tmp_path_factory.mktemp("runs") / "sweep"}))
    assert len(steps) == 2 * 8
    return study, call


def test_the_table_has_a_row_for_each_run_and_variant_with_its_runs_numbers(swept):
    table = swept[0].table
    assert len(table) == 2 * (2 + 3 + 3) and not swept[0].failed
    for row in table.itertuples():
        result = qr.open_run(row.path).result
        assert (row.seed, row.sparsity) == (result["config"]["seed"], result["config"]["sparsity"])
        found = result["variants"][row.variant]
        assert (row.score, row.accuracy, row.bytes) == (*[found["metrics"]["accuracy"]] * 2, found["bytes"])


def test_a_shared_training_gives_the_weights_of_a_run_of_its_own(swept, short):
    assert_same_weights(swept[0].runs[-1], qr.run(**short, sparsity=0.9, pruning="magnitude", seed=1))


def right_answers(study, query):
    """For each seed and test row, whether the variant that `query` picks is right."""
    return np.array([right_rows(qr.open_run(row.path), row.variant) for row in study.table.query(query).itertuples()])


def expected_interval(changes):
    """Student's interval over the seeds, widened by the bootstrap's over the rows."""
    mean = changes.mean()
    seeds = np.array(stats.ttest_1samp(changes.mean(1), 0).confidence_interval()) - mean
    rows = np.array(mean_with_interval(changes.mean(0))["interval"]) - mean
    return np.clip(mean + np.hypot(seeds, rows) * [-1, 1], -1, 1)


def test_intervals_cover_the_seeds_and_the_rows_and_stay_in_range(swept):
    study, summary = swept[0], swept[0].summary.set_index(["setting", "variant"])
    dense = right_answers(study, "sparsity == 0 and variant == 'dense'")
    pruned = right_answers(study, "sparsity == 0.9 and variant == 'sparse'")
    line = summary.loc["sparsity=0.9", "sparse"]
    np.testing.assert_allclose([line.score, line.difference], [pruned.mean(), (pruned - dense).mean()])
    np.testing.assert_allclose([line.difference_low, line.difference_high], expected_interval(pruned - dense))
    assert summary.score_low.min() >= 0 and summary.score_high.max() <= 1
    assert summary.on_front[summary.bytes.idxmin()] and np.isnan(summary.difference.iloc[0])


def test_settings_are_compared_with_one_another(swept):
    study = swept[0]
    (line,) = study.differences.query("variant == 'sparse'").itertuples()
    half, most = (right_answers(study, f"sparsity == {share} and variant == 'sparse'") for share in (0.5, 0.9))
    assert (line.setting, line.against, line.seeds) == ("sparsity=0.9", "sparsity=0.5", 2)
    assert line.difference == pytest.approx((most - half).mean()) and "paired difference" in soup(study).text
    np.testing.assert_allclose([line.difference_low, line.difference_high], expected_interval(most - half))
    assert len(pd.read_csv(study.path / "differences.csv")) == len(study.differences) == 1 + 3


def test_seeds_that_agree_still_have_the_noise_of_the_rows(swept):
    cell = next(cell for cell in swept[0].record.finished if cell.values == {"sparsity": 0.9, "seed": 0})
    lines = summarize(swept[0].path, [cell.model_copy(update={"seed": seed}) for seed in range(3)], []).lines
    for line in lines:
        np.testing.assert_allclose(line.score.interval, cell.variants[line.variant].interval)
    assert any(np.ptp(line.score.interval) > 0.1 for line in lines)


def test_scores_from_different_rows_share_no_table_and_no_column(short):
    settings = [{}, {"selection_only": True}, {"limit": 10}, {"limit": 10, "seed": 1, "lr": 1e-3}]
    runs = [qr.run(**short | {"max_steps": 1, "epochs": None} | more) for more in settings]
    study = qr.compare(runs)
    assert list(study.summary.rows) == ["20 test rows", "20 validation rows", "10 test rows", "10 test rows (set 2)"]
    assert study.summary.difference.isna().all() and study.differences.empty
    assert all(f"On reviews ({rows})" in soup(study).text for rows in study.summary.rows)
    assert "20 validation rows" in study.export("summary.md").read_text()
    listed = qr.list_runs().set_index("path").loc[[str(run.path) for run in runs]]
    assert list(listed.score.isna()) == list(listed.validation_score.notna()) == [False, True, False, False]


def test_a_finished_sweep_trains_nothing_and_opens_after_it_has_moved(swept):
    study, call = swept
    with counting_steps() as steps:
        pd.testing.assert_frame_equal(qr.sweep(**call).table, study.table)
    moved = qr.open_study(shutil.copytree(study.path, "moved"))
    links = [Path("moved", unquote(link["href"])) for link in soup(moved)("a")]
    assert not steps and len(links) == 6 and all(link.is_file() for link in links)
    assert set(moved.table.path) == {str(link.parent) for link in links}
    assert (
        len(moved.export("t.md").read_text().splitlines()) == 2 + 8 and "tabular" in moved.export("t.tex").read_text()
    )
    with pytest.raises(qr.InputError, match=r"\.csv, \.md or \.tex"):
        moved.export("t.xlsx")


def test_compare_finds_the_axes_of_existing_runs(swept, capsys):
    study = swept[0]
    assert main(["compare", str(study.path), "--out", "all"]) == 0 and capsys.readouterr().out == "all/report.html\n"
    np.testing.assert_allclose(sorted(qr.open_study("all").summary.score), sorted(study.summary.score))
    first, last = study.runs[0], study.runs[-2]
    line = qr.compare([first, last.path]).summary.query("variant == 'sparse'").iloc[0]
    assert line.setting == "sparsity=0.9, pruning=magnitude" and line.seeds == 1
    stored = last.result["variants"]["sparse"]["difference"]["interval"]
    assert [line.difference_low, line.difference_high] == pytest.approx(stored)


@pytest.mark.parametrize(("pruning", "pruned_steps"), [("gradual", 8), ("recipe", 20)])
def test_pruning_in_training_uses_the_dense_cell_as_its_twin_and_leaves_no_model_behind(short, pruning, pruned_steps):
    def models():
        return sum(issubclass(type(found), PreTrainedModel) for found in gc.get_objects())

    gc.collect()
    before, alive = models(), []
    with counting_steps() as steps:
        study = qr.sweep(
            **short,
            sparsity=[0.5, 0, 0.7],
            pruning=pruning,
            callbacks=lambda event: event["event"] == "start" and alive.append(models()),
        )
    assert len(steps) == 8 + 2 * pruned_steps and len(list(study.path.glob("*/result.json"))) == 3
    assert list(study.summary.variant) == ["baseline", "sparse", "dense", "sparse"] and alive == [before] * 3


def test_named_configs_are_an_axis_too(short):
    Path("settings.ini").write_text("[full]\nmax_steps = 1\n[lora]\nextends = full\nmethod = lora\n")
    table = qr.sweep(**short, config="full,lora").table
    assert list(zip(table.config, table.variant, strict=True)) == [
        ("full", "dense"),
        ("lora", "dense"),
        ("lora", "adapter"),
    ]


def test_a_failed_cell_is_recorded_and_tried_again_while_the_rest_go_on(short):
    axes = short | {"lr": [1e30, 3e-3], "max_grad_norm": 0}
    study = qr.sweep(**axes)
    assert [cell["lr"] for cell in study.failed] == [1e30] and list(study.table.lr) == [3e-3]
    assert "1 of 2 runs failed" in soup(study).text and "not finite" in soup(study).text
    with counting_steps() as steps:
        assert len(qr.sweep(**axes).failed) == 1 and 0 < len(steps) < 8


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"seeds": [0, 1]}, "Did you mean 'seed'"),
        ({"sparsity": [0.5, 1.5]}, "below 1"),
        ({"task": "sample,missing.csv"}, "No combination can run with task=missing.csv"),
        ({"workers": -1}, "workers must be"),
        ({"backend": "slurm"}, "backend must be"),
    ],
)
def test_a_mistake_in_the_call_is_refused_before_any_work(short, mistake, message):
    with pytest.raises(qr.InputError, match=message):
        qr.sweep(**short | mistake)
    assert not Path("runs").exists()


def test_the_glue_suite_is_averaged_with_and_without_wnli_and_names_what_is_missing(short, real_data):
    for task in ("RTE", "WNLI", "STS-B"):
        shutil.copytree(real_data / "glue" / task, Path("data/glue", task))
    with patch("datasets.load_dataset", side_effect=OSError("no Hub")):
        study = qr.sweep(**short | {"task": "glue", "data": "data", "limit": 32, "predict_unlabelled": False})
    scores = study.summary.set_index("task").score
    assert scores["glue"] == pytest.approx(scores[["rte", "wnli", "stsb"]].mean())
    assert scores["glue without WNLI"] == pytest.approx(scores[["rte", "stsb"]].mean())
    assert len(study.failed) == 6 and "It leaves out cola, sst2" in soup(study).text and "65.7" in soup(study).text


def test_a_sweep_that_is_killed_repeats_no_finished_run(short):
    call = short | {"seed": [0, 1, 2], "out": Path("sweep").resolve()}
    process = kills.started("sweep", call, first := Path("first.log").resolve())
    while len({name for name, _ in kills.steps_in(first)}) < 2 and process.is_alive():
        time.sleep(0.005)
    process.kill()
    process.join()
    finished = {file: file.read_bytes() for file in Path("sweep").glob("*/result.json")}
    with counting_steps() as steps:
        study = qr.sweep(**call)
    assert 1 <= len(finished) < 3 and 0 < len(steps) <= 8 * (3 - len(finished))
    assert all(file.read_bytes() == content for file, content in finished.items()) and len(study.table) == 3
