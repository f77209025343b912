"""No score comes from rows that were trained on, or from their copies."""

import random
import unicodedata
from pathlib import Path

import pandas as pd
import pytest
from helpers import write_lines

import qresearch as qr
from qresearch.data.splits import assign_splits, hold_out, same_text
from qresearch.data.task import joined_texts, labels_of

WORDS = [f"{first}{vowel}{last}" for first in "bdfgklmnprstvz" for vowel in "aeiouéö" for last in "bdgklmnprst"]
FOOTER = " ".join(WORDS[:90])


def sentences(count, length=14, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.sample(WORDS[100:], length)) for _ in range(count)]


def one_word_changed(text, copy):
    words = text.split()
    return " ".join([*words[:6], WORDS[copy], *words[7:]])


COPIES = {
    "punctuation": lambda text, copy: [text, f"“{text}”", f"{text.replace(' ', ', ')}!"][copy],
    "spacing": lambda text, copy: [text, text.replace(" ", "", 5), " ".join(text)][copy],
    "unicode": lambda text, copy: [text, unicodedata.normalize("NFD", text), text.replace("b", "ｂ\u200b")][copy],
    "word": one_word_changed,
    "numbers": lambda text, copy: f"{copy}1 {text[:23]} on 2024-0{copy}-01 at {copy}:30 #{copy}7",
    "footer": lambda text, copy: f"{one_word_changed(text, copy)} {FOOTER}",
    "chinese": lambda text, copy: "".join(
        chr(0x4E00 + WORDS.index(word)) for word in one_word_changed(text, copy).split()
    ),
}


def with_copies(kind, count=200):
    """Three copies of each text, with a label that only memory can tell."""
    chance = random.Random(1)
    labels = chance.choices("ab", k=count)
    rows = [
        (COPIES[kind](text, copy), labels[origin], origin)
        for origin, text in enumerate(sentences(count))
        for copy in range(3)
    ]
    return pd.DataFrame(rows, columns=["text", "label", "origin"])


def origins(splits, frame):
    origin = dict(zip(frame.text, frame.origin, strict=True))
    return [{origin[text] for text in joined_texts(rows)} for rows in splits.labelled().values()]


def assert_apart(groups):
    assert len(groups) == 3 and all(groups) and sum(map(len, groups)) == len(set().union(*groups))


@pytest.mark.parametrize("kind", COPIES)
def test_copies_stay_on_one_side(kind):
    frame = with_copies(kind)
    splits = assign_splits(qr.load_task(frame[["text", "label"]]))
    assert_apart(origins(splits, frame))
    assert sum(map(len, splits.labelled().values())) == 600 and 50 <= len(splits.test) <= 70


@pytest.mark.parametrize("kind", COPIES)
def test_given_splits_keep_every_test_row_and_lose_its_copies(kind):
    frame = with_copies(kind)
    test = frame[:150:3]
    task = qr.load_task({"train": frame.drop(test.index)[["text", "label"]], "test": test[["text", "label"]]})
    splits = assign_splits(task)
    assert_apart(origins(splits, frame))
    assert (len(splits.test), len(splits.train) + len(splits.validation)) == (50, 450)
    assert "100 of the 550 rows of train are duplicates" in " ".join(task.caveats)


def test_a_run_says_how_many_copies_it_left_out(quick):
    rows = pd.read_csv(quick["task"])
    Path("data").mkdir()
    for name, part in {"train": rows[:150], "dev": rows[140:170], "test": rows[165:]}.items():
        part.to_csv(f"data/{name}.csv", index=False)
    run = qr.run(**quick | {"task": "data", "epochs": 1}, out="run")
    assert run.result["data"]["rows"] == {"train": 140, "selection": 25, "test": 35}
    report = run.report().save().read_text()
    assert "10 of the 150 rows of train are duplicates" in report and "5 of the 30 rows of dev are duplicates" in report
    with pytest.raises(qr.InputError, match="Every training row .* has a duplicate in test"):
        assign_splits(qr.load_task({"train": rows, "test": rows}))


def test_a_swapped_pair_is_a_copy_and_another_hypothesis_is_not():
    first, second = sentences(200), sentences(200, seed=1)
    pairs = pd.DataFrame({"text": first + second, "text_pair": second + first, "label": list("ab") * 200})
    splits = assign_splits(qr.load_task(pairs)).labelled().values()
    assert_apart([set(rows["text"]) | set(rows["text_pair"]) for rows in splits])
    other = pairs[:20].assign(text_pair=sentences(20, seed=2))
    assert not qr.load_task({"train": pairs, "test": other}).caveats


RECORDS = {
    "regression": lambda text, at: {"text": text, "label": at / 7},
    "multilabel": lambda text, at: {"text": text, "labels": ["a", "b", "c"][at % 3 :]},
    "tagging": lambda text, at: {"tokens": text.split(), "tags": ["B-X"] + ["O"] * 13},
    "chat": lambda text, at: {"prompt": text, "response": "yes"},
    "qa": lambda text, at: {"question": "which", "context": text, "answer": text[:3]},
    "embedding": lambda text, at: {"query": text, "positive": f"passage {at}"},
    "rerank": lambda text, at: {"query": text, "positive": f"passage {at}", "negative": "none"},
}


def origins_of_any(splits):
    return [{text.removeprefix("which \0 ")[:20] for text in joined_texts(rows)} for rows in splits.labelled().values()]


@pytest.mark.parametrize("objective", RECORDS)
def test_every_objective_keeps_copies_apart(objective):
    frame = with_copies("word", 60)
    rows = pd.DataFrame(map(RECORDS[objective], frame.text, frame.origin))
    for given in (rows, {"train": rows.drop(rows.index[:30:3]), "test": rows[:30:3]}):
        assert_apart(origins_of_any(assign_splits(qr.load_task(given, objective=objective))))


def test_a_corpus_loses_its_held_out_paragraphs_but_not_its_headings():
    lines = [line for text in sentences(50) for line in ("Chapter", text)]
    corpus = pd.DataFrame({"text": lines + [f"{line}." for line in lines[:10]]})
    splits = assign_splits(qr.load_task(corpus, objective="mlm"))
    assert sum(map(len, splits.labelled().values())) == 105 and len(splits.test) == 11


def test_without_copies_the_split_is_that_of_the_texts_own_hashes():
    texts = [f"{text} {at}" for length in (1, 3, 5, 9) for at, text in enumerate(sentences(200, length, length))]
    task = qr.load_task(pd.DataFrame({"text": texts, "label": [0, 1] * 400}))
    held = hold_out(pd.Series([0, 1] * 400).to_numpy(), same_text(texts), 0.1)
    assert list(task.splits["test"]["text"]) == pd.Series(texts)[held].tolist()


def test_splits_ignore_the_order_of_rows_and_survive_new_ones():
    def test_texts(rows):
        return set(qr.load_task(rows[["text", "label"]]).splits["test"]["text"])

    frame = with_copies("word", 400)
    before = test_texts(frame[:1080])
    assert test_texts(frame[:1080].sample(frac=1, random_state=0)) == before
    assert len(before & test_texts(frame)) > 0.85 * len(before)


@pytest.mark.parametrize("templates", [1, 4, 40])
def test_a_word_that_decides_the_label_is_no_copy(templates):
    frames = sentences(templates)
    rows = [(one_word_changed(text, at) + f" {at}", at % 2) for text in frames for at in range(800 // templates // 10)]
    rows = pd.DataFrame(rows * (1 if templates > 4 else 2), columns=["text", "label"]).drop_duplicates()
    for given in (rows, {"train": rows[8:], "test": rows[:8]}):
        splits = assign_splits(qr.load_task(given))
        assert len(splits.train) >= 0.7 * len(rows) and set(labels_of(splits.test)) == {0, 1}


def test_intents_with_one_phrasing_each_still_split_and_say_so():
    rows = [(one_word_changed(text, at), f"intent {text[:7]}") for text in sentences(30) for at in range(20)]
    task = qr.load_task(pd.DataFrame(rows, columns=["text", "label"]))
    assert [len(split) for split in task.splits.values()] == [480, 60, 60]
    assert "follow a template" in task.caveats[0]


@pytest.mark.parametrize("objective", RECORDS)
def test_every_objective_splits_by_a_value_or_by_time(objective):
    texts = sentences(100)
    rows = [
        RECORDS[objective](text, at) | {"shop": f"shop{at % 20}", "day": f"{at // 5 + 1}/1/2024"}
        for at, text in enumerate(texts)
    ]
    file, place = write_lines("rows.jsonl", rows[::-1]), {text[:20]: at for at, text in enumerate(texts)}
    by_shop = origins_of_any(assign_splits(qr.load_task(file, objective=objective, split_by="shop")))
    assert_apart([{place[text] % 20 for text in texts} for texts in by_shop])
    by_day = origins_of_any(assign_splits(qr.load_task(file, objective=objective, split_by_time="day")))
    assert [{place[text] for text in texts} for texts in by_day] == [{*range(80)}, {*range(80, 90)}, {*range(90, 100)}]


@pytest.fixture
def tickets():
    days = pd.date_range("2024-01-01", periods=100)
    return pd.DataFrame({"text": sentences(100), "Art": list("ab") * 50, "shop": list("vwxyz") * 20, "day": days})


def test_the_column_to_split_by_is_not_the_label_and_a_class_may_be_new(tickets):
    assert qr.load_task(tickets.drop(columns="day"), split_by="shop").columns["label"] == "Art"
    tickets.loc[98:, "Art"] = "c"
    task = qr.load_task(tickets, label="Art", split_by_time="day")
    assert task.labels == ["a", "b", "c"] and "The train split has no row of 'c'." in task.caveats


@pytest.mark.parametrize(
    ("changed", "asked", "message"),
    [
        ({"shop": list("xy") * 50}, {"split_by": "shop"}, "line 2: 'shop' is 'x'.*only 2 of the 3.*split_by="),
        ({"shop": ["x", "y", "z", " "] * 25}, {"split_by": "shop"}, "line 5: 'shop' is empty"),
        ({}, {"split_by": "shops"}, "no column 'shops'"),
        ({"day": ["2024-01-31", "2024-02-31"] * 50}, {"split_by_time": "day"}, "line 3: 'day' is '2024-02-31'"),
        ({"day": ["2024-01-31", ""] * 50}, {"split_by_time": "day"}, "line 3: 'day' is ''"),
        ({"day": ["1/2/2024", "3/4/2024"] * 50}, {"split_by_time": "day"}, "no row tells the day from the month"),
        ({"day": "2024-01-31"}, {"split_by_time": "day"}, "only 1 of the 3 different dates"),
        ({}, {"split_by": "shop", "split_by_time": "day"}, "Give one of them"),
        ({}, {"text": "text,Art"}, "'Art' is the label"),
        ({}, {"text": "text,shops"}, "no column 'shops'"),
    ],
)
def test_bad_input_is_refused_with_its_row(tickets, changed, asked, message):
    tickets.assign(**changed).to_csv("a.csv", index=False)
    with pytest.raises(qr.InputError, match=message):
        qr.load_task("a.csv", label="Art", **asked)


def test_given_splits_cannot_be_split_again():
    with pytest.raises(qr.InputError, match="split_by splits a single table.*has its own splits"):
        qr.load_task("sample", split_by="label")


@pytest.mark.parametrize("objective", ["regression", "multilabel", "chat", "embedding", "rerank", "mlm"])
def test_several_columns_serve_every_objective(objective):
    rows = pd.DataFrame(RECORDS.get(objective, RECORDS["regression"])("", at) for at in range(40)).iloc[:, 1:]
    rows = rows.assign(subject=["Late", ""] * 20, body=sentences(40))
    task = qr.load_task(rows, text="subject,body", objective=objective)
    texts = {text.strip() for split in assign_splits(task).labelled().values() for text in joined_texts(split)}
    assert texts == set((rows.subject + "\n" + rows.body).str.strip())


def test_a_column_may_have_a_comma_in_its_name():
    rows = pd.DataFrame({"a": "x", "b": "y", "a,b": sentences(40), "label": [0, 1] * 20})
    assert set(qr.load_task(rows, text="a,b").splits["test"]["text"]) < set(rows["a,b"])
