"""min_precision, from a run to each kind of export."""

import json
import random
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
from helpers import AWKWARD, counting_steps, page
from test_c import answers_in_c

import qresearch as qr
from qresearch.data.task import make_split
from qresearch.runs.seen import read_seen, row_keys
from qresearch.serving.abstention import mean_levels

OFF_TOPIC = ["Zebras migrate in July: good", "Прогноз погоды на завтра", "qzx jvk wpf"]


@pytest.fixture(scope="module")
def tickets():
    """A word gives the label away, but a fifth of the rows lack it."""
    chance, rows = random.Random(0), []
    for index in range(1500):
        label = ("bad", "good")[index % 2]
        words = chance.choices(["the", "parcel", "was", "late", "order", "card", "refund", "Café"], k=8)
        rows.append({"text": " ".join([*words, label if index % 5 else "so so"]), "label": label})
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def given(plain):
    return plain | {"model": "static", "max_steps": 150, "lr": 0.02, "calibration_rows": 16}


@pytest.fixture(scope="module")
def careful(tickets, given, tmp_path_factory):
    more = {"quantize": "int8,native", "min_precision": 0.95}
    return qr.run(tickets, **given | more, out=tmp_path_factory.mktemp("runs") / "careful")


def texts_of_the_test_set(run):
    return json.loads((run.path / "predictions/inputs.json").read_text())["text"]


@pytest.mark.parametrize("variant", ["dense", "int8", "native"])
def test_each_variant_and_its_export_abstain_as_was_measured(careful, variant):
    texts, stored = texts_of_the_test_set(careful), careful.predictions(variant)
    model = qr.load(careful, variant)
    said = model.predict(texts)
    assert said == [None if row["abstained"] else row["prediction"] for row in stored]
    assert [row["prediction"] for row in model.predict_details(texts, top_k=2)] == said
    assert [row["abstained"] for row in model.predict_details(OFF_TOPIC)] == ["unfamiliar"] * 3

    measured = careful.record.variants[variant].abstention
    right = [label == row["label"] for label, row in zip(said, stored, strict=True) if label]
    assert measured.coverage.value == len(right) / len(texts) and 0.6 < measured.coverage.value < 0.95
    assert measured.precision.value == sum(right) / len(right) > 0.95
    own = careful.coverage(variant).set_index("threshold").loc[measured.threshold]
    assert (own.coverage, own.precision) == (measured.coverage.value, measured.precision.value)

    folder = qr.export(careful, "out", variant)
    assert runpy.run_path(str(folder / "predict.py"))["predict"](texts + OFF_TOPIC) == said + [None] * 3
    assert "parcel" not in (folder / "qresearch.json").read_text()


def test_the_c_file_abstains_too(careful):
    texts = [*AWKWARD, *(text.encode() for text in texts_of_the_test_set(careful) + OFF_TOPIC)]
    labels, classes, *_ = answers_in_c(careful, "int8", [(text,) for text in texts])
    expected = qr.load(careful, "int8").predict([text.decode(errors="replace") for text in texts])
    differing = sum([*labels, None][index] != label for index, label in zip(classes, expected, strict=True))
    assert differing <= 1 and list(classes[-3:]) == [-1] * 3  # The row at the threshold may fall on either side.


def test_a_file_gets_the_reasons_and_the_share_beside_the_test_sets(careful, capsys):
    pd.DataFrame({"text": ["the parcel was late order card refund good", *OFF_TOPIC]}).to_csv("new.csv", index=False)
    table = qr.predict_file(careful, "new.csv", "out.parquet", variant="int8")
    assert table.prediction.fillna("").tolist() == ["good", "", "", ""]
    assert pd.read_parquet("out.parquet").abstained.fillna("").tolist() == ["", *["unfamiliar"] * 3]
    usual = 1 - careful.record.variants["int8"].abstention.coverage.value
    assert f"3 of 4 rows (75.0%, against {usual:.1%} of the test set)" in "".join(capsys.readouterr())


def test_a_quantized_copy_gets_a_rule_of_its_own(careful):
    def rule(model):
        return model.served.abstention.threshold, model.served.abstention.min_familiarity

    qr.quantize(careful, "native", out="copy")
    assert rule(qr.load("copy")) == rule(qr.load(careful, "native")) != rule(qr.load(careful, "dense"))


def test_a_copy_that_cannot_support_the_precision_is_refused_and_not_written(careful):
    spoilt = qr.load(careful)
    for weights in spoilt.model.parameters():
        weights.data.zero_()
    with pytest.raises(qr.InputError, match="the highest that .* support for int8 is"):
        qr.quantize(spoilt, "int8", out="copy")
    assert not Path("copy").exists()


def test_without_the_runs_rows_the_rule_is_copied_with_a_warning(careful, caplog):
    copy = qr.quantize(qr.export(careful, "exported"), "int8")
    assert copy.served.abstention == qr.load(careful).served.abstention
    assert "may miss min_precision=0.95" in caplog.text


def test_a_stored_rule_and_stored_keys_mean_what_they_did():
    """Both hold hashes, so a change in how texts are hashed would spoil them without an error."""
    folder = Path(__file__).parent / "stored/abstaining"
    expected, model = json.loads((folder / "expected.json").read_bytes()), qr.load(folder / "int8")
    texts = list(expected["answers"])
    said = [[row["prediction"], row["abstained"]] for row in model.predict_details(texts)]
    assert said == list(expected["answers"].values())
    assert mean_levels(texts, model.served.abstention.levels).round(4).tolist() == expected["mean_levels"]
    assert set(row_keys(make_split(expected["trained"], None, None, []))) < set(read_seen(folder).trained)


def test_the_report_says_what_is_answered(careful):
    assert "With min_precision=0.95, dense answers" in page(careful) and "coverage against dense" in page(careful)


def test_what_the_rows_cannot_support_is_refused_before_training(tickets, given):
    with counting_steps() as steps:
        with pytest.raises(qr.InputError, match=r"can support at most 0\.9\d+, .* at least [\d,]+ more"):
            qr.run(tickets, **given, min_precision=0.999)
        with pytest.raises(qr.InputError, match="for classification, not regression"):
            qr.run(tickets.assign(label=tickets.index / 7), **given, min_precision=0.9)
        with pytest.raises(qr.InputError, match="0.95 means 95%"):
            qr.run(tickets, **given, min_precision=95)
    assert not steps and not Path("runs").exists()


@pytest.mark.slow
def test_a_model_that_cannot_support_it_is_refused_and_kept(tickets, given):
    noisy = tickets.assign(label=tickets.label.where(tickets.index % 7 > 1, "good"))
    noisy.loc[noisy.index % 7 == 1, "label"] = "bad"
    for _ in range(2):  # The second call must not take it for finished.
        with pytest.raises(qr.InputError, match="the highest that .* support for dense is") as refusal:
            qr.run(noisy, **given, min_precision=0.97)
    highest, model = re.search(r"dense is (0\.\d+).*model='(.*?)'", str(refusal.value)).groups()
    with counting_steps() as steps:
        run = qr.run(noisy, model=model, method="none", min_precision=float(highest), quantize=[])
    assert not steps and run.record.main_variant.abstention.coverage.value > 0
