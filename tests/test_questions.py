"""Extractive question answering, through the one path."""

import pytest
from helpers import page, spec_for, write_lines

import qresearch as qr

ASKED = [{"question": "was", "context": "the the was good the"}, {"question": "was", "context": "the was the the"}]


@pytest.fixture(scope="module")
def trained(questions, tmp_path_factory):
    more = {"quantize": ["int8", "int4", "nf4"], "sparsity_curve": [0.9]}
    return qr.run(**questions | more, out=tmp_path_factory.mktemp("runs") / "qa")


def test_every_variant_finds_answers_and_abstains(trained):
    assert list(trained.result["variants"]) == ["dense", "int8", "int4", "nf4"]
    for name, variant in trained.result["variants"].items():
        assert variant["metrics"]["exact_match"] > 0.9 > 0.5 > trained.result["chance"]
        assert qr.load(trained, name).predict(ASKED) == ["good", ""]
    assert qr.load(trained).predict_details(ASKED)[0]["start"] == 12
    assert "chosen on the validation set" in page(trained)


def test_a_lone_file_is_split_by_article(questions):
    titles = [set(split["title"]) for split in qr.load_task(questions["task"]).splits.values()]
    assert len(titles) == 3 and sum(map(len, titles)) == len(set.union(*titles)) == 40


def test_the_threshold_does_not_depend_on_the_reported_rows(trained, questions):
    splits, thresholds = dict(qr.load_task(questions["task"]).splits), []
    for test in (splits["test"], splits["test"].filter(lambda row: not row["answers"]["text"])):
        run = qr.run(
            **questions | {"task": splits | {"test": test}, "model": trained, "method": "none", "out": len(test)}
        )
        thresholds.append(run.result["data"]["facts"]["threshold"])
    assert thresholds[0] == thresholds[1] != 0


@pytest.mark.parametrize(
    "how",
    [
        {"method": "qlora"},
        {"method": "none", "sparsity": 0.3, "pruning": "sparsegpt"},
        {"sparsity": 0.5, "pattern": "structured"},
    ],
)
@pytest.mark.slow
def test_adapters_pruning_and_teachers_keep_the_answers(trained, questions, how):
    teacher = {} if how.get("method") == "none" else {"teacher": trained, "baseline": trained, "epochs": 2}
    run = qr.run(**questions | {"model": trained} | teacher | how)
    assert all(variant["metrics"]["f1"] > 0.85 for variant in run.result["variants"].values())


@pytest.mark.slow
def test_on_real_squad_a_span_decodes_to_its_answer_and_a_cut_answer_gets_none(real_data):
    spec = spec_for(
        "squad", data=real_data, model="google/bert_uncased_L-2_H-128_A-2", max_length=48, stride=4, limit=300
    )
    rows, examples, cut = spec.data.splits.train, spec.model.examples(spec.data.splits.train), 0
    for row, truth in zip(rows, examples.truths, strict=True):
        start = row["answers"]["answer_start"][0]
        end = start + len(row["answers"]["text"][0])
        for window, (first, last) in zip(truth["windows"], truth["spans"], strict=True):
            seen = window.offsets[window.inside][0, 0], window.offsets[window.inside][-1, 1]
            if seen[0] <= start and end <= seen[1]:
                assert window.offsets[first, 0] <= start < window.offsets[first, 1]
                assert window.offsets[last, 0] < end <= window.offsets[last, 1]
            else:
                assert (first, last) == (0, 0)
                cut += seen[0] < end and start < seen[1]
    assert cut > 20 and examples.targets.tolist() == [list(span) for row in examples.truths for span in row["spans"]]


@pytest.mark.slow
def test_real_squad_files_load_whole(real_data):
    assert len(qr.load_task("squad", real_data).splits["dev"]) == 10_570
    second = qr.load_task("squad_v2", real_data)
    assert second.subset and sum(map(len, second.splits.values())) == 6_078


def test_an_answer_outside_its_context_is_named_by_row(questions):
    rows = [{"question": "q", "context": "the cat", "answer": answer} for answer in ("cat", "dog")]
    with pytest.raises(qr.InputError, match="line 2: the answer 'dog' is not in its context"):
        qr.load_task(write_lines("wrong.jsonl", rows))
