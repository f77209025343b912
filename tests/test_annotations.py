"""Entities and labels as annotation tools write them."""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from helpers import write_lines

import qresearch as qr
from qresearch.serving.tags import entities_in

ANNA, PARIS, WRONG = (0, 4, "PER"), (9, 14, "LOC"), (5, 8, "LOC")
BOTH = ("Anna:PER", "Paris:LOC")
TEXTS = [f"Anna saw Paris on day {day}" for day in range(40)]


def entities(task):
    """Each row's entities, sorted."""
    rows = []
    for row in (row for split in task.splits.values() for row in split):
        chunks = entities_in([task.labels[tag] for tag in row["tags"]])
        rows.append(tuple(f"{' '.join(row['tokens'][first:end])}:{kind}" for first, end, kind in chunks))
    return sorted(rows)


def studio_spans(spans):
    return [{"start": start, "end": end, "text": TEXTS[0][start:end], "labels": [kind]} for start, end, kind in spans]


def plain_spans(spans):
    return [{"start": start, "end": end, "label": kind} for start, end, kind in spans]


def studio(annotated):
    def annotation(spans):
        return {"result": [{"from_name": "ner", "value": value} for value in studio_spans(spans)]}

    tasks = [{"data": {"text": text}, "annotations": list(map(annotation, own))} for text, own in annotated.items()]
    return write_lines("studio.jsonl", tasks)


def studio_rows(annotated):
    rows = []
    for number, (text, own) in enumerate(annotated.items()):
        for annotator, spans in enumerate(own):
            rows.append({"text": text, "id": number, "annotator": annotator, "annotation_id": len(rows)})
            if spans:
                rows[-1]["ner"] = studio_spans(spans)
    return rows


def studio_min(annotated):
    return write_lines("min.jsonl", studio_rows(annotated))


def studio_csv(annotated):
    rows = [row | {"ner": json.dumps(row["ner"]) if "ner" in row else ""} for row in studio_rows(annotated)]
    pd.DataFrame(rows).to_csv("studio.csv", index=False)
    return "studio.csv"


def prodigy(annotated):
    rows = [
        {"text": text, "_input_hash": number, "_task_hash": number, "_view_id": "ner_manual", "answer": "accept"}
        | ({"spans": plain_spans(spans)} if spans else {})
        for number, (text, own) in enumerate(annotated.items())
        for spans in own
    ]
    return write_lines("prodigy.jsonl", rows)


@pytest.mark.parametrize("export", [studio, studio_min, studio_csv, prodigy])
@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([[ANNA, PARIS], [PARIS, ANNA]], BOTH),
        ([[ANNA, PARIS], [(0, 5, "PER"), PARIS]], BOTH),
        ([[ANNA, PARIS], [ANNA, WRONG], [PARIS]], BOTH),
        ([[ANNA], [], []], ()),
        ([[]], ()),
        ([[ANNA], []], None),
        ([[ANNA, PARIS], [ANNA]], None),
        ([[ANNA], [(0, 4, "LOC")], []], None),
    ],
)
def test_annotators_vote_on_each_span_and_a_tie_is_no_negative(export, annotations, expected):
    annotated = dict.fromkeys(TEXTS[:20], [[ANNA, PARIS]] * 2) | dict.fromkeys(TEXTS[20:], annotations)
    task = qr.load_task(export(annotated))
    assert entities(task) == sorted([BOTH] * 20 + ([] if expected is None else [expected] * 20))
    assert task.dropped == ({"train": 20} if expected is None else {})


def test_doccano_annotators_agree_whatever_their_ids_and_may_divide_the_work():
    with zipfile.ZipFile("export.zip", "w") as archive:
        for person, spans in enumerate([[ANNA, PARIS], [PARIS, ANNA]]):
            marked = [{"id": person, "start_offset": a, "end_offset": b, "label": kind} for a, b, kind in spans]
            rows = [
                {
                    "id": at,
                    "text": text,
                    "entities": [] if at % 3 == person else marked,
                    "relations": [],
                    "Comments": [],
                }
                for at, text in enumerate(TEXTS)
            ]
            archive.writestr(f"{person}.jsonl", "\n".join(map(json.dumps, rows)))
    assert entities(qr.load_task("export.zip")) == [BOTH] * 40


def test_in_doccano_an_empty_list_is_a_vote_from_an_annotator_who_finished():
    def export(is_empty):
        with zipfile.ZipFile("export.zip", "w") as archive:
            for person in range(3):
                labels = [[] if person and is_empty(at) else [ANNA] for at in range(40)]
                rows = [{"id": at, "text": TEXTS[at], "label": own, "Comments": []} for at, own in enumerate(labels)]
                archive.writestr(f"{person}.jsonl", "\n".join(map(json.dumps, rows)))
        return qr.load_task("export.zip", unannotated="negative")

    assert entities(export(lambda at: at % 10 == 0)).count(()) == 4
    assert entities(export(lambda at: at >= 32)).count(()) == 0


def test_a_split_with_nothing_marked_is_not_scored_as_negatives():
    splits = {
        "train": pd.DataFrame([{"text": text, "label": [ANNA]} for text in TEXTS]),
        "test": pd.DataFrame([{"text": f"Ed left at {hour}", "label": []} for hour in range(20)]),
    }
    with pytest.raises(qr.InputError, match="20 of 20 texts"):
        qr.load_task(splits)
    assert entities(qr.load_task(splits, unannotated="skip")) == [("Anna:PER",)] * 40


@pytest.mark.parametrize("view", [{"_view_id": "ner"}, {}])
def test_prodigy_gives_a_text_its_accepted_spans(view):
    answers = {ANNA: "accept", WRONG: "reject", PARIS: "accept"}
    rows = [
        {"text": text, "_input_hash": text, "_task_hash": f"{text}{span}", "answer": answer, **view}
        | {"spans": plain_spans([span])}
        for at, text in enumerate(TEXTS)
        for span, answer in (answers if at < 30 else {WRONG: "reject"}).items()
    ]
    task = qr.load_task(write_lines("teach.jsonl", rows))
    assert (entities(task), task.dropped) == ([BOTH] * 30, {"train": 10})
    spans = [span | {"answer": answer} for span, answer in zip(plain_spans(answers), answers.values(), strict=True)]
    for more in ({}, {"answer": "accept", "_task_hash": 1, **view}):
        rows = [{"text": text, "spans": spans, **more} for text in TEXTS]
        assert entities(qr.load_task(write_lines("merged.jsonl", rows))) == [BOTH] * 40


@pytest.mark.parametrize("tool", [{}, {"id": 1, "Comments": []}])
@pytest.mark.parametrize("is_done", [lambda at: at < 12, lambda at: at % 5])
def test_texts_that_may_be_untouched_need_a_choice(tool, is_done):
    rows = [{"text": text, "label": [ANNA] if is_done(at) else [], **tool} for at, text in enumerate(TEXTS)]
    path, done = write_lines("all.jsonl", rows), sum(bool(row["label"]) for row in rows)
    with pytest.raises(qr.InputError, match=f"{40 - done} of 40 texts.*unannotated='skip'"):
        qr.load_task(path)
    skipped = qr.load_task(path, unannotated="skip")
    assert (entities(skipped), skipped.dropped) == ([("Anna:PER",)] * done, {"train": 40 - done})
    assert entities(qr.load_task(path, unannotated="negative")).count(()) == 40 - done


def test_null_is_no_annotation_and_an_empty_list_is_one():
    rows = [{"text": text, "label": [ANNA] if at < 20 else None} for at, text in enumerate(TEXTS)]
    rows += [{"text": f"it rained on day {day}", "label": []} for day in range(5)]
    task = qr.load_task(write_lines("a.jsonl", rows))
    assert (entities(task), task.dropped) == ([()] * 5 + [("Anna:PER",)] * 20, {"train": 20})
    assert entities(qr.load_task("a.jsonl", unannotated="negative")).count(()) == 25


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "length",
    [
        len,
        lambda text: len(text.encode("utf-16-le")) // 2,
        lambda text: len(text.encode()),
        lambda text: len(text.replace("\r\n", "\n")),
    ],
)
def test_offsets_are_read_in_their_own_unit(name, length):
    starts = ["🎉🎉 Grüße,\r\n\r\nnow\n", "Hi\r\n\r\n", ""]
    rows = [
        {"text": start + text, "label": [[length(start) + a, length(start) + b, kind] for a, b, kind in (ANNA, PARIS)]}
        for start in starts
        for text in TEXTS[:10]
    ]
    write_lines("a.jsonl", rows)
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    assert entities(qr.load_task(name)) == [BOTH] * 30


def test_doccano_counts_utf16_where_no_spaces_show_it():
    rows = [{"id": at, "text": f"🎉北京很大{at}", "label": [[2, 4, "LOC"]], "Comments": []} for at in range(20)]
    assert entities(qr.load_task(write_lines("a.jsonl", rows))) == [("北 京:LOC",)] * 20


def words(tags="B-PER O B-LOC O O O O"):
    return pd.DataFrame(
        [
            (number, place, word, "NN", tag)
            for number, text in enumerate(TEXTS)
            for place, (word, tag) in enumerate(zip([*text.split(), "."], tags.split(), strict=True))
        ],
        columns=["sentence_id", "word_id", "word", "pos", "tag"],
    )


def with_blank_rows(rows, separator):
    blocks = (block.to_csv(sep=separator, header=False, index=False) for _, block in rows.groupby(words().sentence_id))
    return separator.join(rows.columns) + "\n" + "\n".join(blocks)


WORD_ROWS = {
    "ids.csv": words().drop(columns="word_id").to_csv(),
    "first.csv": words().assign(sentence_id=words().sentence_id.where(words().word_id == 0)).to_csv(index=False),
    "positions.csv": words().drop(columns="sentence_id").to_csv(index=False),
    "stops.csv": words()[["word", "tag"]].to_csv(index=False),
    "german.csv": words()[["sentence_id", "word", "tag"]].to_csv(index=False, header=["Satz", "Wort", "Art"], sep=";"),
    "no header.csv": words()[["sentence_id", "word", "tag"]].to_csv(index=False, header=False),
    "blank.csv": with_blank_rows(words()[["word", "tag"]], ","),
    "blank.tsv": with_blank_rows(words()[["sentence_id", "word", "tag"]], "\t"),
    "io.csv": words("PER O LOC O O O O").to_csv(index=False),
    "middle.txt": with_blank_rows(words()[["word", "tag", "pos"]], " ").partition("\n")[2],
}


@pytest.mark.parametrize("name", WORD_ROWS)
def test_a_row_for_each_word_is_read_as_sentences(name):
    Path(name).write_text(WORD_ROWS[name])
    task = qr.load_task(name)
    assert entities(task) == [BOTH] * 40
    assert task.fingerprint == qr.load_task(name, objective="tagging").fingerprint == qr.load_task(words()).fingerprint


def test_words_without_a_tag_need_a_choice_and_other_tags_can_be_named():
    sparse = words().replace({"tag": {"O": ""}})
    with pytest.raises(qr.InputError, match="row 1: some words .* unannotated='negative'"):
        qr.load_task(sparse)
    assert entities(qr.load_task(sparse, unannotated="negative")) == [BOTH] * 40
    speech = words("N V N P N D S").rename(columns={"tag": "upos"}).drop(columns="pos")
    assert qr.load_task(speech).labels == qr.load_task(speech.assign(ner=words().tag), label="upos").labels


def tagged(**columns):
    rows = [{"tokens": ["Ann", "Marie", "Lee", "Ed", "ran", str(at)]} for at in range(20)]
    return pd.DataFrame([row | {name: tags.split() for name, tags in columns.items()} for row in rows])


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER M-PER E-PER S-PER O O",
        "B-PER M-PER E-PER W-PER O O",
        "I-PER I-PER E-PER I-PER O O",
        "PER-B PER-I PER-I PER-B O O",
        "b_PER i_PER i_PER b_PER o o",
        "B-PER I-PER I-PER B-PER 0 0",
    ],
)
def test_every_scheme_gives_the_same_entities(tags):
    assert entities(qr.load_task(tagged(tags=tags))) == [("Ann Marie Lee:PER", "Ed:PER")] * 20


def test_a_few_different_rows_of_tags_are_no_classes():
    rows = [(text, ["B-PER O B-LOC O O O", "B-PER O O O O O"][at % 2]) for at, text in enumerate(TEXTS)]
    assert entities(qr.load_task(pd.DataFrame(rows, columns=["text", "label"]))) == [("Anna:PER",)] * 20 + [BOTH] * 20


@pytest.mark.parametrize("tag", ["X-PER", "BPER", "BB-PER"])
def test_an_unknown_prefix_is_refused(tag):
    with pytest.raises(qr.InputError, match=f"row 1: the tag '{tag}' has no known prefix"):
        qr.load_task(tagged(tags=f"B-PER I-PER {tag} O O O"))


def test_of_several_columns_the_entities_are_taken_or_we_ask():
    names, places = "B-PER I-PER I-PER B-PER O O", "O O B-LOC O O O"
    rows = tagged(tags="N N N N V D", chunks="B-NP I-NP I-NP B-NP B-VP O", bio=names)
    assert qr.load_task(rows).labels == ["O", "B-PER", "I-PER"]
    with pytest.raises(qr.InputError, match="'bio', 'inner' could hold the tags.*label="):
        qr.load_task(rows.assign(inner=tagged(tags=places).tags))
    Path("a.conll").write_text("".join(f"Ann B-PER O\nLee I-PER B-LOC\n{at} O O\n\n" for at in range(20)))
    with pytest.raises(qr.InputError, match="'2', '3'.* could hold the tags"):
        qr.load_task("a.conll")
    assert qr.load_task("a.conll", label="2").labels == ["O", "B-PER", "I-PER"]
    with pytest.raises(qr.InputError, match="'gold', 'silver' could hold the tags"):
        qr.load_task(pd.DataFrame([{"text": text, "gold": [ANNA], "silver": [PARIS]} for text in TEXTS]))


def label_sets(task):
    return sorted([task.labels[at] for at in ids] for split in task.splits.values() for ids in split["label"])


@pytest.mark.parametrize(
    "spellings",
    [
        [{"labels": cell} for cell in (["a", "b"], ["a"], [], None, "N/A", ["?"])],
        [{"labels": cell} for cell in ("a,b", "a", "", None, "N/A", "-")],
        [{"a": a, "b": b} for a, b in ((1, 1), (1, 0), (0, 0), (None, None), (-1, -1), (1, "?"))],
    ],
)
def test_a_row_that_nobody_labelled_is_not_one_with_no_label(spellings):
    rows = [{"text": f"text number {at}"} | labels for at, labels in enumerate(spellings * 10)]
    for given in (write_lines("a.jsonl", rows), pd.DataFrame(rows)):
        task = qr.load_task(given)
        assert (label_sets(task), task.dropped) == ([[]] * 10 + [["a"]] * 10 + [["a", "b"]] * 10, {"train": 30})


def test_annotators_vote_on_sets_of_labels():
    ballots = [[["a", "b"], ["b", "a"]], [["a"], [], []], [["a"], ["b"]]] * 10
    rows = [
        {"text": f"text {at}", "_task_hash": at, "accept": picked, "answer": "accept"}
        for at, own in enumerate(ballots)
        for picked in own
    ]
    task = qr.load_task(write_lines("a.jsonl", rows))
    assert (label_sets(task), task.dropped) == ([[]] * 10 + [["a", "b"]] * 10, {"train": 10})
    rows = [{"id": at, "text": f"text {at}", "label": ["a", "b"][: at % 3], "Comments": []} for at in range(60)]
    with pytest.raises(qr.InputError, match="20 of 60 texts.*unannotated="):
        qr.load_task(write_lines("doccano.jsonl", rows))
    assert qr.load_task("doccano.jsonl", unannotated="skip").dropped == {"train": 20}
