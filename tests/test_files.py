"""Users' files, as people save them, give the same task as a clean one; or a refusal that names the place."""

import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qresearch as qr

AWKWARD = ['She said "no", twice', "two\nlines; one text", "café – “très” bien €5", "007", "NA", "=1+1", " spaced  "]
TEXTS = [*AWKWARD, *(f"review number {index}, in short" for index in range(33))]
ROWS = [[text, ("None", "good")[index % 2]] for index, text in enumerate(TEXTS)]
HEADER = ["text", "label"]


def delimited(rows, separator):
    csv.writer(stream := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
    return stream.getvalue()


def records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def binary(write):
    def written(rows):
        write(pd.DataFrame(rows), stream := io.BytesIO())
        return stream.getvalue()

    return written


FORMATS = {
    "a.csv": lambda rows: delimited(rows, ","),
    "semicolons.csv": lambda rows: delimited(rows, ";"),
    "a.tsv": lambda rows: delimited(rows, "\t"),
    "a.json": lambda rows: json.dumps(records(rows), ensure_ascii=False, indent=1),
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in records(rows)),
    "a.xlsx": binary(lambda frame, to: frame.to_excel(to, header=False, index=False)),
    "a.parquet": binary(lambda frame, to: frame[1:].set_axis(frame.iloc[0].tolist(), axis=1).to_parquet(to)),
}
ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
}
LAYOUTS = {
    "clean": [HEADER, *ROWS],
    "headers": [[" Text", "LABEL "], *ROWS],
    "labels": [HEADER, *([text, f" {label.upper()}" if n % 5 == 0 else label] for n, (text, label) in enumerate(ROWS))],
    "empty rows": [HEADER, ["", ""], *ROWS[:9], ["", ""], *ROWS[9:]],
    "other columns": [["id", "label", "text"], *([str(n), label, text] for n, (text, label) in enumerate(ROWS))],
    "other names": [["Meinung", "Urteil"], *ROWS],
}
SHEETS = {
    "title": [["Survey results", ""], ["Exported", "May 3"], ["", ""], HEADER, *ROWS],
    "no header": ROWS,
    "repeated header": [HEADER, *ROWS[:20], HEADER, *ROWS[20:]],
    "margin": [["", *row, ""] for row in (HEADER, *ROWS)],
}


def load(name, content, **parameters):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return qr.load_task(name, **parameters)


def rows_of(task):
    return sorted([row["text"], task.labels[row["label"]]] for split in task.splits.values() for row in split)


@pytest.fixture(scope="module")
def clean():
    task = qr.load_task(pd.DataFrame(ROWS, columns=HEADER))
    assert rows_of(task) == sorted(ROWS) and task.labels == ["good", "None"]
    return task.fingerprint


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_in_every_form_gives_the_same_task(clean, name):
    sheet = name.endswith(("csv", "tsv", "xlsx"))
    for layout, rows in (LAYOUTS | (SHEETS if sheet else {})).items():
        content = FORMATS[name](rows)
        forms = {"plain": content.encode() if isinstance(content, str) else content}
        forms |= {form: encode(content) for form, encode in ENCODINGS.items() if isinstance(content, str)}
        for form, raw in forms.items():
            # Three accents among made-up rows are too few to tell one Windows code page from another.
            encoding = "cp1252" if form == "windows-1252" else None
            assert load(name, raw, encoding=encoding).fingerprint == clean, (layout, form)
        assert load(f"{name}.gz", gzip.compress(forms["plain"])).fingerprint == clean, layout


@settings(max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.text('ab ,;\t"\n\\=0é\u2028', min_size=1).filter(str.strip), min_size=1, max_size=8),
    st.sampled_from(["a.csv", "semicolons.csv", "a.tsv", "a.jsonl"]),
)
def test_what_the_user_typed_is_what_the_model_sees(texts, name):
    rows = [*([text, "good"] for text in texts), *ROWS[7:]]
    assert rows_of(load(name, FORMATS[name]([HEADER, *rows]))) == sorted(rows)


SENTENCES = {
    "cp1252": ("Le colis n’est jamais arrivé, très déçu", "Très bon produit, livré à temps"),
    "cp1250": ("Przesyłka nie dotarła, proszę o zwrot", "Zboží je skvělé, děkuji"),
    "cp1251": ("Посылка так и не пришла", "Очень хороший товар"),
    "cp1256": ("لم يصل الطرد حتى الآن", "منتج ممتاز وسعر مناسب"),
    "shift_jis": ("注文した品がまだ来ません", "とても使いやすいです"),
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_an_encoding_is_told_reported_and_can_be_overridden(encoding):
    rows = [[f"{SENTENCES[encoding][index % 2]} {index}", "ab"[index % 2]] for index in range(40)]
    for name in ("a.csv", "a.jsonl"):
        task = load(name, FORMATS[name]([HEADER, *rows]).encode(encoding))
        assert rows_of(task) == sorted(rows) and f"{name} was read as" in task.caveats[0]
        assert qr.load_task(name, encoding=encoding).fingerprint == task.fingerprint
    assert rows_of(qr.load_task(name, encoding="latin-1")) != sorted(rows)
    assert "read as latin-1" in qr.load_task(name, encoding="latin-1", objective="clm").notes[0]
    for wrong, message in (("utf-8", "line 1: the bytes are not valid utf-8"), ("base64", "the name of an encoding")):
        with pytest.raises(qr.InputError, match=message):
            qr.load_task(name, encoding=wrong)


def workbook(**sheets):
    with pd.ExcelWriter("a.xlsx") as book:
        for title, rows in sheets.items():
            pd.DataFrame(rows).to_excel(book, sheet_name=title, header=False, index=False)
    return "a.xlsx"


def test_the_sheet_with_the_data_is_read_and_another_can_be_named(clean, quick):
    legend = [["label", "comment"], *(["ab"[index % 2], f"this is meaning {index}"] for index in range(12))]
    for title in ("Legend", "Sheet2"):
        task = qr.load_task(workbook(**{title: legend, "Data": [["Feedback", "label"], *ROWS]}))
        assert task.fingerprint == clean and "'Data' was read. sheet=" in task.caveats[0]
    assert qr.load_task("a.xlsx", sheet="sheet2").labels == qr.load_task("a.xlsx", sheet=1).labels == ["a", "b"]
    folders = {qr.Experiment(**quick | {"task": "a.xlsx"}, sheet=sheet).path for sheet in ("Data", "Sheet2")}
    assert len(folders) == 2
    with pytest.raises(qr.InputError, match="sheets 'May', 'June'. Name the one to read with sheet="):
        qr.load_task(workbook(May=[HEADER, *ROWS], June=[HEADER, *ROWS[:10]]))


def test_decimal_commas_give_the_same_scores():
    rows = [[text, f"{index / 4}"] for index, text in enumerate(TEXTS)]
    commas = [[text, score.replace(".", ",")] for text, score in rows]
    task = load("a.csv", delimited([["text", "score"], *rows], ","))
    assert task.objective == "regression"
    for separator in ",;\t":
        assert load("b.csv", delimited([["text", "score"], *commas], separator)).fingerprint == task.fingerprint


def test_a_lone_quote_in_a_tsv_swallows_no_row():
    Path("six").mkdir()
    texts = ["one", '"two', "three", "four", "five", "six"]
    for split in ("train", "dev"):
        Path(f"six/{split}.tsv").write_text("text\tlabel\n" + "".join(f"{t}\t{n % 2}\n" for n, t in enumerate(texts)))
    assert list(qr.load_task("six").splits["train"]["text"]) == texts


def test_rows_without_text_or_label_are_counted_and_reported(quick):
    Path("a.csv").write_text(quick["task"].read_text() + ",positive\nno label,\n")
    run = qr.run(**quick | {"task": "a.csv", "max_steps": 1})
    assert run.result["data"]["dropped"] == {"train": 2}
    assert "excluded (line 202, 203)" in run.report().save().read_text()


def test_a_single_file_is_split_stratified_with_identical_texts_on_one_side():
    rows = [[f"Text {index // 2}" if index % 2 else f"text  {index // 2}", "ab"[index < 200]] for index in range(1000)]
    splits = load("a.csv", delimited([HEADER, *rows], ",")).splits
    assert {name: (len(split), sum(split["label"])) for name, split in splits.items()} == {
        "train": (800, 160),
        "dev": (100, 20),
        "test": (100, 20),
    }
    numbers = [{text.split()[1] for text in split["text"]} for split in splits.values()]
    assert sum(map(len, numbers)) == len(set.union(*numbers))


@pytest.mark.parametrize("dev", ["dev", "valid", "validation", "val", "eval", "validation_matched"])
def test_label_ids_follow_the_names_across_a_folders_files(dev):
    Path("mine").mkdir()
    Path("mine/train.csv").write_text("premise,hypothesis,label\na,b,yes\nc,d,no\n")
    Path(f"mine/{dev}.jsonl").write_text('{"Hypothesis": "f", "Premise": "e", "Label": "YES"}\n')
    Path("mine/test.tsv").write_text("premise\thypothesis\ng\th\n")
    task = qr.load_task("mine")
    assert task.splits["dev"][0] == {"text": "e", "text_pair": "f", "label": task.labels.index("yes")}
    assert task.splits["test"][0] == {"text": "g", "text_pair": "h"}


def test_datasets_objects_keep_their_splits_and_class_names():
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["zebra", "ant"]))
    task = qr.load_task(datasets.DatasetDict(train=rows, validation=rows.select([1])))
    assert (task.labels, list(task.splits), task.splits["dev"][0]["label"]) == (["zebra", "ant"], ["train", "dev"], 1)


GOOD = "".join(f"text {index},{'ab'[index % 2]}\n" for index in range(20))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((name, "", f"{name} is empty") for name in FORMATS),
        ("a.csv", "text,label\n", "a.csv is empty"),
        ("a.json", "[]", "a.json is empty"),
        ("a.csv", "text,label\nx,a\ny,A\n", "a.csv has only one class"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b",\n', "a.jsonl, line 3: broken JSON"),
        ("a.jsonl", '{"text": "a", "label": 1\n{"text": "b", "label": 0}\n', "a.jsonl, line 1: broken JSON"),
        ("a.jsonl", '{"text": "a", "label": [[1, 2]]}\n{"text": "b", "label": [[1]]}', "'label' holds lists"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "\\ud83d", "label": 0}', "line 2: 'text' holds half"),
        ("a.csv", f'text,label\n{GOOD}"open,a\n{GOOD}', "a.csv, line 22: a quote is opened"),
        ("a.csv", f"text,label\n{GOOD}well, then,a\n", "a.csv, line 22: 3 fields"),
        ("a.csv", "text,label,label\nx,a,b\ny,b,a\n", "a.csv has 2 columns called 'label'"),
        ("a.csv", "text,topic,sentiment\nx,a,b\n", "any of 'topic', 'sentiment'. Name it with label="),
        ("a.csv", "q,a,label\nwho is it,it is me,x\nhow is it,it is fine,y\n", "any of 'q', 'a'. Name it with text="),
        ("a.csv", "text,score\nx,1.5\ny,2.5\nz,high\n", "a.csv, line 4: the label 'high' is not a number"),
        ("a.csv", f"text,label\n{'x' * 1_000_001},a\n", "line 2: a field is over the limit of 1,000,000"),
        ("a.json", "[" * 100_000, "limit of 100 levels"),
        ("a.csv.gz", gzip.compress(GOOD.encode(), mtime=0)[:-9], "Cannot read a.csv.gz"),
        ("a.xlsx", "text,label", "not a readable xlsx"),
        ("a.pdf", "%PDF", "Save it as one of"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_refusal_names_the_file_and_the_line(name, content, message):
    with pytest.raises(qr.InputError, match=message):
        load(name, content)


def test_a_dev_label_that_train_lacks_is_named_with_its_line():
    Path("train.csv").write_text(f"text,label\n{GOOD}")
    Path("dev.csv").write_text('text,label\n"two\nlines",a\nodd,c\n')
    with pytest.raises(qr.InputError, match="dev.csv, line 4: the label 'c' is not among the training labels"):
        qr.load_task(".")
