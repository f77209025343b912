"""The named tasks: from the authors' files, and from the Hub's columns."""

import shutil
from pathlib import Path

import datasets
import pytest

import qresearch as qr
from qresearch.cli.main import main
from qresearch.data.catalog import TASKS
from qresearch.data.splits import assign_splits

ROWS = {
    "cola": {"train": 8551, "dev": 1043, "test": 1063},
    "sst2": {"train": 67349, "dev": 872, "test": 1821},
    "mrpc": {"train": 3668, "dev": 408, "test": 1725},
    "stsb": {"train": 5749, "dev": 1500, "test": 1379},
    "qqp": {"train": 23496, "dev": 7600},
    "mnli": {"train": 12808, "dev": 9815, "dev_mismatched": 1000},
    "rte": {"train": 2490, "dev": 277, "test": 3000},
    "wnli": {"train": 635, "dev": 71, "test": 146},
    "imdb": {"train": 2000, "test": 1000},
    "news": {"train": 4000, "test": 7600},
    "limit": {"train": 23559, "test": 1000},
    "nlu": {"train": 9960, "test": 1076},
    "snips": {"train": 13784, "dev": 700},
    "emotion": {"train": 16000, "dev": 2000, "test": 2000},
}
METRICS = {"cola": "mcc", "mrpc": "f1", "qqp": "f1", "stsb": "spearman"}


@pytest.fixture
def brief(quick, real_data):
    return quick | {"data": real_data, "limit": 24, "max_steps": 2}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_a_named_task_loads_whole_and_trains(name, brief, real_data):
    task = qr.load_task(name, data=real_data)
    assert {split: len(rows) for split, rows in task.splits.items()} == ROWS[name]
    result = qr.run(**brief | {"task": task}).result
    assert result["metric"] == METRICS.get(name, "accuracy") and result["training"]["steps"] == 2
    assert result["data"]["reported_on"] == ("test" if name in ("imdb", "news", "limit", "nlu", "emotion") else "dev")
    partial = name in ("qqp", "mnli", "imdb", "news", "nlu")
    assert result["data"]["subset"] == partial == ("not comparable" in " ".join(result["notes"]))


def test_labels_mean_what_their_names_say(real_data):
    expected = {"sst2": "positive", "rte": "not_entailment", "mrpc": "equivalent", "cola": "acceptable"}
    for name, label in (expected | {"news": "Business", "emotion": "sadness", "qqp": "duplicate"}).items():
        task = qr.load_task(name, data=real_data)
        assert task.labels[task.splits.get("dev", task.splits.get("test"))[0]["label"]] == label


def test_mnli_is_scored_on_both_dev_sets(brief):
    for name, headline, other in (("mnli-m", "dev", "dev_mismatched"), ("mnli-mm", "dev_mismatched", "dev")):
        result = qr.run(**brief | {"task": name}).result
        assert (result["data"]["reported_on"], list(result["variants"]["dense"]["other_splits"])) == (headline, [other])


def test_qnli_can_be_scored_without_its_train_file(brief):
    with pytest.raises(qr.InputError, match="QNLI has no train split to train on"):
        qr.run(**brief | {"task": "qnli"})
    rte = qr.run(**brief | {"task": "rte"})
    scored = qr.run(**brief | {"task": "qnli", "model": rte.path, "method": "none", "sparsity_curve": 0.5})
    assert scored.result["data"]["rows"] == {"dev": 24} and scored.result["sparsity_curve"]["split"] == "dev"
    assert len(qr.load_task("qnli", data=brief["data"]).splits["dev"]) == 5463


@pytest.mark.slow
def test_sst2_keeps_a_sentence_and_its_phrases_on_one_side(real_data):
    roles = assign_splits(qr.load_task("sst2", data=real_data))
    trained = "\n".join(f" {text.strip()} " for text in roles.train.to_dict()["text"])
    phrases = [text for text in roles.validation.to_dict()["text"] if len(text.split()) >= 4][::8]
    assert len(phrases) > 300 and not any(f" {phrase.strip()} " in trained for phrase in phrases)


def test_glue_submission_files_are_written(brief):
    run = qr.run(**brief | {"task": "wnli", "limit": None})
    header, *rows = [line.split("\t") for line in (run.path / "predictions/WNLI.tsv").read_text().splitlines()]
    test = qr.load_task("wnli", data=brief["data"]).splits["test"]
    said = qr.load(run).predict(list(zip(test["text"], test["text_pair"], strict=True)))
    assert header == ["index", "prediction"]
    assert rows == [[str(index), "1" if label == "entailment" else "0"] for index, label in enumerate(said)]


def test_places_are_tried_in_order(real_data, monkeypatch, capsys):
    for place in ("given", "environment", "settings"):
        shutil.copytree(real_data / "glue/WNLI", f"{place}/glue/WNLI", copy_function=shutil.copyfile)
    Path("settings.ini").write_text("[DEFAULT]\ndata = settings")
    Path("nbs").mkdir()
    monkeypatch.chdir("nbs")
    assert Path(qr.load_task("wnli").source).resolve().parts[-3] == "settings"
    monkeypatch.setenv("QRESEARCH_DATA", "environment")
    assert Path(qr.load_task("wnli").source).resolve().parts[-3] == "environment"
    assert Path(qr.load_task("wnli", data="../given").source).resolve().parts[-3] == "given"

    assert main(["tasks"]) == 0
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(listed) == list(TASKS) and "environment/glue/WNLI" in listed["wnli"] and "nyu-mll/glue" in listed["rte"]


def test_bull_reads_the_users_csv():
    Path("bull").mkdir()
    rows = "".join(f"tweet number {index},{('age', 'not_cyberbullying')[index % 2]}\n" for index in range(40))
    Path("bull/cyberbullying_tweets.csv").write_text(f"tweet_text,cyberbullying_type\n{rows}")
    assert qr.load_task("bull", data=".").labels == ["age", "not_cyberbullying"]


def classes(*names):
    return datasets.ClassLabel(names=list(names))


PAIR, GLUE = {"sentence1": "a", "sentence2": "b", "idx": 0}, "train validation test"
MNLI = "train validation_matched validation_mismatched test_matched test_mismatched"
EMOTIONS = classes("sadness", "joy", "love", "anger", "fear", "surprise")
HUB = {  # task: what load_dataset is asked for, the splits, the other columns, the label column and its values
    "rte": (("nyu-mll/glue", "rte"), GLUE, PAIR, "label", classes("entailment", "not_entailment")),
    "mrpc": (("nyu-mll/glue", "mrpc"), GLUE, PAIR, "label", classes("not_equivalent", "equivalent")),
    "stsb": (("nyu-mll/glue", "stsb"), GLUE, PAIR, "label", [0.5, 3.8]),
    "sst2": (("nyu-mll/glue", "sst2"), GLUE, {"sentence": "a"}, "label", classes("negative", "positive")),
    "qqp": (
        ("nyu-mll/glue", "qqp"),
        GLUE,
        {"question1": "a", "question2": "b"},
        "label",
        classes("not_duplicate", "duplicate"),
    ),
    "mnli": (
        ("nyu-mll/glue", "mnli"),
        MNLI,
        {"premise": "a", "hypothesis": "b"},
        "label",
        classes("entailment", "neutral", "contradiction"),
    ),
    "imdb": (
        ("stanfordnlp/imdb", "plain_text"),
        "train test unsupervised",
        {"text": "a"},
        "label",
        classes("neg", "pos"),
    ),
    "news": (
        ("fancyzhx/ag_news", None),
        "train test",
        {"text": "a"},
        "label",
        classes("World", "Sports", "Business", "Sci/Tech"),
    ),
    "emotion": (("dair-ai/emotion", "split"), GLUE, {"text": "a"}, "label", EMOTIONS),
    "limit": (("IBM/limit", None), "train test", {"sentence": "a"}, "motion", ["no", "yes"]),
    "nlu": (
        ("xingkunliuxtracta/nlu_evaluation_data", None),
        "train",
        {"text": "a", "label": 3},
        "scenario",
        ["alarm", "audio"],
    ),
    "snips": (("benayas/snips", None), "train test", {"text": "a"}, "category", ["GetWeather", "PlayMusic"]),
    "someone/reviews:en": (("someone/reviews", "en"), "train test", {"review": "a"}, "stars", classes("bad", "good")),
}


@pytest.mark.parametrize("name", HUB)
def test_the_hub_path_on_parquet_files_with_the_hubs_columns(name, monkeypatch, tmp_path):
    address, splits, others, label, values = HUB[name]
    names = getattr(values, "names", values)
    for split in splits.split():
        hidden = address[0].endswith("glue") and split.startswith("test") and name != "mrpc"
        labels = [-1 if hidden else index % 2 if names is not values else names[index % 2] for index in range(40)]
        columns = {
            key: [f"{value} {split} {n}" if isinstance(value, str) else value for n in range(40)]
            for key, value in others.items()
        }
        rows = datasets.Dataset.from_dict(columns | {label: labels})
        (rows if names is values else rows.cast_column(label, values)).to_parquet(f"{split}.parquet")
    load_dataset = datasets.load_dataset

    def local_hub(path, config, revision):
        assert (path, config) == address
        files = {split: str(tmp_path / f"{split}.parquet") for split in splits.split()}
        return load_dataset("parquet", data_files=files, cache_dir=tmp_path / "cache")

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", local_hub)
    task = qr.load_task(name)
    assert task.labels == ([] if name == "stsb" else names)
    assert set(task.splits["train"]["label"]) == ({0.5, 3.8} if name == "stsb" else {0, 1})
    roles = assign_splits(task)
    assert roles.reported_on == ("dev" if "glue" in address[0] else "test")
    assert ("test" in roles.unlabelled) == ("glue" in address[0])


def test_missing_data_names_the_places_tried(monkeypatch):
    def unreachable(*arguments, **options):
        raise ConnectionError("no network")

    Path("empty").mkdir()
    monkeypatch.setenv("QRESEARCH_DATA", "other")
    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    with pytest.raises(
        qr.InputError,
        match=r"empty/glue/RTE \(data\); other/glue/RTE \(QRESEARCH_DATA\); the Hugging Face Hub.*no network",
    ):
        qr.load_task("rte", data="empty")
