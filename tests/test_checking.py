"""Wrong labels, an old model against a new one, and explanations."""

import random
from pathlib import Path

import pandas as pd
import pytest

import qresearch as qr
from qresearch.cli.main import main

WORDS = ["the", "cat", "was", "on", "a", "mat", "at", "noon", "and", "we", "saw", "it", "run", "off", "to", "town"]
CUES = {"bad": "awful", "good": "great", "refund": "money"}


def rows_of(labels, count, seed):
    chance = random.Random(seed)
    chosen = [labels[row % len(labels)] for row in range(count)]
    texts = [" ".join([*chance.choices(WORDS, k=9), CUES[label]]) for label in chosen]
    return pd.DataFrame({"message": texts, "kind": chosen})


@pytest.fixture(scope="module")
def given(plain):
    return plain | {"model": "static", "max_steps": 60, "lr": 0.02, "text": "message", "label": "kind"}


@pytest.fixture(scope="module")
def updated(given, tmp_path_factory):
    """A file that gained rows and a class between two runs, and has gained more since."""
    folder = tmp_path_factory.mktemp("updated")
    rows = pd.concat([rows_of(["bad", "good"], 200, seed=0), rows_of(list(CUES), 300, seed=1)], ignore_index=True)
    for name, count in (("old", 200), ("new", 410)):
        rows[:count].to_csv(folder / "rows.csv", index=False)
        qr.run(folder / "rows.csv", **given, out=folder / name)
    rows.to_csv(folder / "rows.csv", index=False)
    return folder


def test_old_and_new_are_scored_on_the_rows_that_neither_has_seen(updated):
    old, new, rows = str(updated / "old"), str(updated / "new"), pd.read_csv(updated / "rows.csv")
    both = qr.evaluate_models([old, new], updated / "rows.csv")
    tested = [
        set(qr.open_run(run).path.joinpath("predictions/inputs.json").read_text().split('"')) for run in (old, new)
    ]
    is_unseen = (rows.message.isin(tested[0]) | (rows.index >= 200)) & (
        rows.message.isin(tested[1]) | (rows.index >= 410)
    )
    unseen = rows[is_unseen]
    assert both.left_out == len(rows) - len(unseen)

    said = {run: pd.Series(qr.load(run).predict(list(unseen.message)), unseen.index) for run in (old, new)}
    assert [both.evaluations[run].score for run in said] == [(own == unseen.kind).mean() for own in said.values()]
    assert both.evaluations[new].difference["interval"][0] > 0
    assert set(both.changed.row) == set(unseen.index[said[old] != said[new]])
    assert list(both.changed.text) == list(rows.message[both.changed.row])
    refund = both.per_class.set_index("label").loc["refund"]
    assert refund[old] == 0 and refund.low > 0.5 and refund.rows == (unseen.kind == "refund").sum()


def test_the_command_prints_the_comparison_and_writes_the_changes(updated, capsys):
    command = ["evaluate", str(updated / "old"), str(updated / "new"), "--task", str(updated / "rows.csv")]
    assert main([*command, "--out", "changed.csv"]) == 0
    printed = capsys.readouterr().out
    assert "rows are left out" in printed and "lacks the classes 'refund'" in printed
    assert f"changed on {len(pd.read_csv('changed.csv'))} rows" in printed
    assert main([*command, "--out", "changed.csv"]) == 2 and "exists already" in capsys.readouterr().err

    exported = qr.export(updated / "new", "shipped")
    assert "cannot tell which rows" in repr(qr.evaluate_models([exported], updated / "rows.csv"))
    with pytest.raises(qr.InputError, match="needs the data of .*its rows have changed"):
        qr.open_run(updated / "old").suspect_labels()


def test_no_threshold_is_chosen_on_rows_that_an_earlier_run_trained_on(updated):
    rows = pd.read_csv(updated / "rows.csv")[:410]
    with pytest.raises(qr.InputError, match="validation rows that the model was not trained on"):
        more = {"method": "none", "validation_rows": 200, "min_precision": 0.95}
        qr.run(rows, model=updated / "new", text="message", label="kind", **more)


def test_explain_finds_the_word_that_decides(updated, dense):
    model = qr.load(updated / "new")
    explanation = model.explain("we saw the money at noon")
    assert [word for word, _ in explanation] == ["we", "saw", "the", "money", "at", "noon"]
    assert (max(explanation, key=lambda pair: pair[1])[0], explanation.label) == ("money", "refund")
    assert dict(model.explain("we saw the money at noon", label="good"))["money"] < 0
    for variant in dense.record.variants:
        assert dict(qr.load(dense, variant).explain("the good was"))["good"] > 0
    for text, label in ((["a", "b", "c"], None), ("money", "refunds")):
        with pytest.raises(qr.InputError, match="one text|Did you mean 'refund'"):
            model.explain(text, label)


@pytest.mark.parametrize("way", ["file", "memory", "split_by"])
def test_suspect_labels_gives_the_rows_of_the_users_table(toys, plain, way):
    rows = rows_of(list(CUES), 300, seed=0).assign(customer=[f"c{row % 50}" for row in range(300)])
    wrong = set(range(6, 300, 30))
    rows.loc[list(wrong), "kind"] = "good"
    rows.loc[2, "message"] = ""  # The rows after one that is excluded keep their numbers.
    rows.to_csv("rows.csv", index=False)
    more = {"text": "message", "label": "kind", "split_by": "customer" if way == "split_by" else None}
    run = qr.run(rows if way == "memory" else Path("rows.csv"), model=toys(), max_steps=1, **plain | more)
    suspects = qr.open_run(run.path).suspect_labels()
    expected = {row for row in wrong if rows.message[row] not in (run.path / "predictions/inputs.json").read_text()}
    assert set(suspects.row[: len(expected)]) == expected and len(expected) > 5
    assert list(suspects.text) == list(rows.message[suspects.row]) and suspects.prediction[0] == "bad"
