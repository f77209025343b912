"""`qresearch predict` keeps the user's rows and adds the answers."""

import csv
import io
import json
import subprocess
import sys
import tracemalloc
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import qresearch as qr
from qresearch.cli.main import main

ROWS = 'id,Text,prediction\n007,the was good good,mine\n008,,\n009,"=1+1 bad bad",x\n'


def test_order_and_columns_are_kept_and_formulas_stay_text(dense, capsys):
    Path("new.csv").write_text(ROWS)
    assert main(["predict", str(dense.path), "new.csv"]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["id", "Text", "prediction", "prediction_2", "probability"]
    assert [row[:4] for row in rows] == [
        ["007", "the was good good", "mine", "positive"],
        ["008", "", "", qr.load(dense).predict([""])[0]],
        ["009", "'=1+1 bad bad", "x", "negative"],
    ]
    assert 0.5 < float(rows[0][4]) <= 1


def test_an_onnx_variant_and_the_check_of_a_task_import_no_heavy_library(dense):
    Path("new.csv").write_text(ROWS)
    program = f"""
import sys
from qresearch.cli.main import main
from qresearch.config.parameters import DataParameters
from qresearch.data.lookup import check_task
check_task(DataParameters(task="new.csv"))
assert main(["predict", {str(dense.path)!r}, "new.csv", "--variant", "int8", "--top-k", "1", "--out", "out.csv"]) == 0
assert not {{"torch", "transformers", "datasets", "pandas", "pyarrow", "scipy"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert pd.read_csv("out.csv").prediction_2[0] == "positive"


def test_formats_with_types_keep_the_text_exactly(dense):
    Path("new.csv").write_text(ROWS)
    for ending in ("xlsx", "jsonl", "json", "parquet"):
        qr.predict_file(dense, "new.csv", out=f"out.{ending}", variant="nf4")
    cell = openpyxl.load_workbook("out.xlsx").active["B4"]
    assert (cell.value, cell.data_type) == ("=1+1 bad bad", "s")
    for frame in (pd.read_json("out.jsonl", lines=True), pd.read_json("out.json"), pd.read_parquet("out.parquet")):
        assert (frame["Text"][2], frame["prediction_2"][2]) == ("=1+1 bad bad", "negative")


@pytest.mark.parametrize("name", ["new.txt", "new.csv"])
def test_a_file_of_bare_texts_loses_no_line(dense, name):
    Path(name).write_text("the was good good\nthe bad bad\n")
    assert qr.predict_file(dense, name)["prediction"].tolist() == ["positive", "negative"]


def test_the_input_is_never_overwritten(dense, capsys):
    Path("new.csv").write_text(ROWS)
    assert main(["predict", str(dense.path), "new.csv", "--out", "./new.csv", "--overwrite"]) == 2
    assert "other than the input" in capsys.readouterr().err and Path("new.csv").read_text() == ROWS


def test_an_existing_file_is_refused_before_any_work_unless_overwrite_is_given(dense, capsys):
    Path("new.csv").write_text(ROWS)
    Path("out.csv").write_text("mine")
    with pytest.raises(qr.InputError, match="out.csv exists already.*overwrite=True"):
        qr.predict_file("no such run", "new.csv", out="out.csv")
    assert main(["predict", str(dense.path), "new.csv", "--out", "out.csv"]) == 2
    assert "--overwrite" in capsys.readouterr().err and Path("out.csv").read_text() == "mine"
    assert main(["predict", str(dense.path), "new.csv", "--out", "out.csv", "--overwrite"]) == 0
    assert len(pd.read_csv("out.csv")) == 3


def test_offsets_count_in_the_cell_as_it_is_written(jobs):
    run = qr.run(**jobs["tagging"], out="run")
    texts = ["@the good was bad", "+44 good", " =the bad", "the good", ""]
    pd.DataFrame({"id": range(5), "text": texts}).to_csv("new.csv", index=False)
    returned = qr.predict_file(run, "new.csv", out="out.csv")
    written = pd.read_csv("out.csv", keep_default_na=False, converters={"prediction": json.loads})
    assert written.text.tolist() == [f"'{text}" for text in texts[:3]] + texts[3:]
    for frame in (returned, written):
        assert all(frame.prediction[:4]) and frame.prediction[4] == []
        for text, spans in zip(frame.text, frame.prediction, strict=True):
            assert [text[span["start"] : span["end"]] for span in spans] == [span["text"] for span in spans]


def test_a_blank_side_of_a_pair_is_trained_on_and_answered(quick):
    rows = pd.read_csv(quick["task"]).assign(subject=["", "the", "was", "the"] * 50)
    rows.to_csv("pairs.csv", index=False)
    run = qr.run(**quick | {"task": "pairs.csv"}, text="subject", text_pair="text", out="run")
    assert sum(run.result["data"]["rows"].values()) == 200 and not run.result["data"]["dropped"]
    Path("new.csv").write_text("id,subject,text\n1,,good good\n2,the,\n3,,\n")
    expected = qr.load(run).predict([("", "good good"), ("the", ""), ("", "")])
    assert qr.predict_file(run, "new.csv").prediction.tolist() == expected


def test_a_question_needs_both_of_its_parts(questions):
    run = qr.run(**questions | {"epochs": 1, "limit": 16}, out="run")
    Path("new.csv").write_text("question,context\nwas,the good\n,the good\nwas,\n")
    assert qr.predict_file(run, "new.csv").prediction.notna().tolist() == [True, False, False]


def test_several_columns_are_one_text_in_training_and_in_a_file(quick):
    rows = pd.read_csv(quick["task"]).rename(columns={"text": "body"}).assign(subject=["", "the", "was", " "] * 50)
    rows.to_csv("mail.csv", index=False)
    run = qr.run(**quick | {"task": "mail.csv"}, text="subject,body", out="run")
    assert sum(run.result["data"]["rows"].values()) == 200
    expected = qr.load(run).predict_details(["good good", "bad bad", "the\nwas good"])
    cells = "good good,\n,bad bad\nwas good,the\n"
    for header, text in (("Body,Subject\n", None), ("a,b\n", "b, a"), ("", "2,1")):
        Path("new.csv").write_text(header + cells)
        frame = qr.predict_file(run, "new.csv", text=text)
        assert frame.shape == (3, 4)
        assert frame.probability.tolist() == pytest.approx([row["probability"] for row in expected])
    with pytest.raises(qr.InputError, match="has no column 'title'"):
        qr.predict_file(run, "mail.csv", text="title,body")


@pytest.fixture
def loaded(dense, monkeypatch):
    """The run, with its model opened once for all of a test's calls."""
    predictor = qr.load(dense, "int8")
    monkeypatch.setattr("qresearch.backends.file_prediction.load", lambda *_, **__: predictor)
    return str(dense.path)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nwas good\n\nwas bad\n", ["was good", "", "was bad"]),
        ("id,text\n1,was good\n,\nid,text\n3,Average\n", ["was good", "", "text", "Average"]),
        ("Late again\nwas good\nwas bad\n", ["Late again", "was good", "was bad"]),
        ("Terrible\nwas good\nreview\n", ["Terrible", "was good", "review"]),
        ("May's export\n\nid;text\n1;was good\n2;was bad\n\n", ["was good", "was bad"]),
    ],
)
def test_one_row_goes_out_for_each_row_in(loaded, content, texts):
    Path("new.csv").write_text(content)
    frame = qr.predict_file(loaded, "new.csv")
    assert frame.iloc[:, -3].tolist() == texts and frame.prediction.notna().all()


CELLS = st.text("ab ,;\t\"\n\r'0é", max_size=6)


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(CELLS, CELLS, CELLS).map(list), min_size=1, max_size=5), st.sampled_from(["csv", "tsv"]))
def test_every_cell_of_a_csv_comes_back(loaded, rows, kind):
    # A TSV record of several lines, each with a row's tabs, is read as rows with stray quotes.
    assume(kind == "csv" or not any("\t" in text and set(text) & set("\r\n") for text in map("".join, rows)))
    rows, separator = [["id", "text", " Notes "], *rows], "," if kind == "csv" else "\t"
    with open(f"new.{kind}", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(rows)
    qr.predict_file(loaded, f"new.{kind}", out=f"out.{kind}", overwrite=True)
    with open(f"out.{kind}", encoding="utf-8-sig", newline="") as file:
        assert [row[:3] for row in csv.reader(file, delimiter=separator)] == rows


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | CELLS,
    lambda values: st.lists(values, max_size=2) | st.dictionaries(CELLS, values, max_size=2),
    max_leaves=4,
)


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.fixed_dictionaries({"text": CELLS}, optional={"id": VALUES, "meta": VALUES}), min_size=1, max_size=4)
)
def test_every_value_of_json_comes_back(loaded, records):
    Path("new.json").write_text(json.dumps(records))
    for out in ("out.jsonl", "out.parquet", "out.xlsx"):
        assert main(["predict", loaded, "new.json", "--out", out, "--overwrite"]) == 0
    found = [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]
    kept = [{key: value for key, value in row.items() if key not in ("prediction", "probability")} for row in found]
    assert json.dumps(kept, sort_keys=True) == json.dumps(records, sort_keys=True)
    assert pq.read_table("out.parquet")["text"].to_pylist() == [row["text"] for row in records]


def test_types_survive_parquet_and_xlsx(loaded):
    columns = {
        "id": [1, None],
        "text": ["was good", None],
        "price": [1.5, None],
        "ok": [True, False],
        "code": ["007", "1"],
    }
    columns |= {"when": [datetime(2024, 1, 2, 3, 4), None]}
    narrow = {"small": pa.array([0.1, 2], pa.float32()), "tags": pa.array([[1], []], pa.list_(pa.int8()))}
    pq.write_table(table := pa.table(columns | narrow), "new.parquet")
    for file, out in (("new.parquet", "out.parquet"), ("new.parquet", "out.xlsx"), ("out.xlsx", "again.xlsx")):
        frame = qr.predict_file(loaded, file, out=out)
        assert frame.id.tolist() == [1, None] and frame.when[0] == columns["when"][0]
    assert pq.read_table("out.parquet").select(table.column_names).equals(table)
    sheet = {name: cells for name, *cells in zip(*openpyxl.load_workbook("again.xlsx").active.values, strict=True)}
    assert columns.items() <= sheet.items() and sheet["small"] == [0.1, 2] and sheet["ok"][0] is True


def test_a_cell_that_xlsx_cannot_hold_is_refused_before_any_prediction(loaded, monkeypatch):
    Path("new.csv").write_text(f"text\nwas good\n{'word ' * 8000}\n")
    monkeypatch.setattr(qr.Predictor, "predict_details", None)
    with pytest.raises(qr.InputError, match="line 3 .row 2 of the data.*40,000 characters.*limit of 32,767"):
        qr.predict_file(loaded, "new.csv", out="out.xlsx")


def test_the_command_works_in_a_pipe_with_top_k(loaded, monkeypatch, capsys):
    for content in ("was good good\nwas bad bad\n", '{"text": "was good good"}\n{"text": "was bad bad"}\n'):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode("utf-16"))))
        assert main(["predict", loaded, "-", "--top-k", "2", "--format", "jsonl"]) == 0
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert [[label for label, _ in row["top"]] for row in rows] == [
            ["positive", "negative"],
            ["negative", "positive"],
        ]
        assert rows[0]["top"][0] == [rows[0]["prediction"], rows[0]["probability"]]
    Path("new.txt").write_text("\nwas good good\n")
    qr.predict_file(loaded, "new.txt", out="out.parquet", top_k=1)
    labels = [top[0]["label"] for top in pq.read_table("out.parquet")["top"].to_pylist()]
    assert labels == qr.load(loaded, "int8").predict(["", "was good good"])


@pytest.mark.parametrize("out", ["out.csv", "out.json", "out.parquet", "out.xlsx"])
def test_an_interrupted_command_leaves_the_earlier_file(loaded, monkeypatch, out):
    Path("new.txt").write_text("good\n" * 2001)
    Path(out).write_text("earlier")
    answers = Mock(side_effect=[[{"prediction": "positive"}] * 2000, KeyboardInterrupt])
    monkeypatch.setattr(qr.Predictor, "predict_details", answers)
    assert main(["predict", loaded, "new.txt", "--out", out, "--overwrite"]) == 130
    assert {path.name for path in Path().iterdir()} == {"new.txt", out} and Path(out).read_text() == "earlier"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "json"])
def test_the_command_holds_only_a_batch_and_shows_progress(loaded, capsys, kind):
    def peak(count):
        rows = pd.DataFrame({"text": ["was good"] * count, "notes": "x" * 500})
        rows.to_csv("new.csv", index=False) if kind == "csv" else rows.to_json("new.json", orient="records")
        tracemalloc.start()
        try:
            assert main(["predict", loaded, f"new.{kind}", "--out", f"out.{kind}", "--overwrite"]) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(16_000) < 1.3 * peak(6_000)
    assert "16,000 of 16,000 rows (100%)" in capsys.readouterr().err
