"""`qresearch serve` and an exported `serve.py`, as clients on loopback see them."""

import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from urllib.error import HTTPError
from urllib.request import urlopen

import jsonschema
import numpy as np
import pytest
import uvicorn
from bs4 import BeautifulSoup
from helpers import TEXTS, program
from huggingface_hub import InferenceClient
from starlette.responses import HTMLResponse

import qresearch as qr
from qresearch.cli.main import main
from qresearch.cli.serve import served_model
from qresearch.serving.http.app import listen, make_app
from qresearch.serving.http.settings import Settings

PAIRS = [["was", "good good"], ["was 3", "bad"], ["the", "the was"]]


class Client:
    """It checks each answer against the server's OpenAPI description."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.api = self.get("/openapi.json")

    def get(self, path):
        with urlopen(self.url + path) as response:
            return json.load(response)

    def send(self, path, content):
        try:
            with urlopen(self.url + path, content) as response:
                return response.status, json.load(response)
        except HTTPError as error:
            return error.code, json.load(error)

    def post(self, path, **body):
        status, answer = self.send(path, json.dumps(body).encode())
        assert status == 200, answer
        described = self.api["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(answer, described | {"components": self.api["components"]})
        return answer

    def refusal(self, path, **body):
        status, answer = self.send(path, json.dumps(body).encode())
        return status, answer["error"]


@contextmanager
def serving(served, test_page="", **given):
    settings = Settings(port=0, **given)
    app = make_app(served, settings)
    app.add_route("/test", lambda request: HTMLResponse(test_page))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with listen(settings) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


def opened(run, variant="int8"):
    model = qr.load(run, variant)
    return model, served_model(model, model.folder)


@pytest.fixture(scope="module")
def client(dense):
    with serving(opened(dense)[1], max_texts=8, max_characters=2000, max_body_bytes=20_000) as client:
        yield client


@pytest.mark.parametrize("variant", ["int8", "dense"])
def test_a_classifier_answers_as_predict_does(dense, variant):
    model, served = opened(dense, variant)
    texts = [*TEXTS, "", "naïve 東京 \U0001f600", "the was " * 200 + "good"]
    expected = model.predict_details(texts)
    with serving(served) as client:
        assert client.post("/details", inputs=texts) == expected
        batch = client.post("/predict", inputs=[[text] for text in texts])
        assert batch == client.post("/predict", inputs=texts)
        assert [labels[0]["label"] for labels in batch] == model.predict(texts)
        scores = [labels[0]["score"] for labels in batch]
        assert scores == pytest.approx([answer["probability"] for answer in expected], abs=1e-5)
        logits = [label["score"] for label in client.post("/predict", inputs=texts[0], raw_scores=True)]
        assert logits == pytest.approx(sorted(model.outputs(texts[:1])[0], reverse=True))
        assert client.get("/info")["model_id"] == f"dense/{variant}"


def test_the_hubs_client_classifies(client, dense):
    hub = InferenceClient(client.url, provider="hf-inference", token="unused")
    (best,) = hub.text_classification("good good", top_k=1)
    assert [best.label] == qr.load(dense, "int8").predict(["good good"])
    assert len(hub.text_classification("good good")) == 2 and hub.health_check()
    assert hub.get_endpoint_info()["model_type"]["classifier"]["label2id"] == {"negative": 0, "positive": 1}


BAD_BODIES = {
    "empty": (b"", 400, "not JSON"),
    "cut": (b'{"inputs": "a', 400, "not JSON"),
    "latin-1": (b'{"inputs": "caf\xe9"}', 400, "UTF-8"),
    "half a character": (b'{"inputs": "\\ud83d"}', 400, "not JSON"),
    "deep": (b'{"inputs": ' + b"[" * 5000, 400, "not JSON"),
    "no texts": (b'{"inputs": []}', 400, "empty"),
    "no object": (b'["a"]', 422, "object with `inputs`"),
    "no inputs": (b'{"text": "a"}', 422, "`inputs` is missing"),
    "object": (b'{"inputs": {"a": "b"}}', 422, "must be a text"),
    "number": (b'{"inputs": ["a", 1]}', 422, "must be a text"),
    "null": (b'{"inputs": null}', 422, "must be a text"),
    "pair": (b'{"inputs": [["a", "b"]]}', 422, "must be a text"),
    "option": (b'{"inputs": "a", "raw_scores": "yes"}', 422, "`raw_scores`"),
    "parameter": (b'{"inputs": "a", "parameters": {"top_k": 0}}', 422, "top_k"),
    "many": (json.dumps({"inputs": ["a"] * 9}).encode(), 413, "--max-texts"),
    "long": (json.dumps({"inputs": ["a", "b" * 2001]}).encode(), 413, "Input 1 has 2,001 characters"),
    "large": (b" " * 5_000_000, 413, "--max-body-bytes"),
    "large, in chunks": ([b" " * 10_000] * 3, 413, "--max-body-bytes"),
}


@pytest.mark.parametrize("name", BAD_BODIES)
def test_a_bad_body_is_refused_with_its_cause(client, name):
    content, status, words = BAD_BODIES[name]
    actual, answer = client.send("/predict", content)
    assert actual == status and words in answer["error"] and answer["error_type"] == "Validation"


def test_a_wrong_route_names_the_right_one(client):
    advice = "Use POST /predict, or see /docs."
    assert client.refusal("/embed", inputs="a") == (424, f"This model is for classification. {advice}")
    assert client.refusal("/classify", inputs="a") == (404, f"Not Found. {advice}")
    assert client.refusal("/info", inputs="a")[0] == 405


def test_requests_share_a_batch_and_the_queue_has_an_end(dense):
    model, served = opened(dense)
    model.served.runner.cores = 1
    running, release, sizes = threading.Event(), threading.Event(), []

    def details(rows):
        sizes.append(len(rows))
        running.set()
        release.wait(60)
        return model.predict_details(rows)

    texts = [f"{number} good" for number in range(5)]  # Of equal length.
    with serving(replace(served, details=details), max_queue=4) as client, ThreadPoolExecutor(5) as pool:
        sent = [pool.submit(client.send, "/details", json.dumps({"inputs": texts[0]}).encode())]
        running.wait(60)
        sent += [pool.submit(client.send, "/details", json.dumps({"inputs": text}).encode()) for text in texts[1:]]
        refused = next(as_completed(sent))
        assert client.get("/health") == {"status": "ok"}
        release.set()
        for request, expected in zip(sent, model.predict_details(texts), strict=True):
            assert request is refused or request.result() == (200, expected)
    status, answer = refused.result()
    assert (status, answer["error_type"], sizes) == (429, "Overloaded", [1, 3])


def test_concurrent_requests_each_get_their_own_answer(dense):
    model, served = opened(dense)
    model.served.runner.cores = 3
    texts = [f"{number} {'the ' * (number % 5)}good" for number in range(120)]
    expected = model.predict_details(texts)
    with serving(served) as client, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda text: client.post("/details", inputs=text), texts)) == expected


def test_an_abstention_has_no_labels(dense):
    model, served = opened(dense)
    model.served.abstains = lambda inputs, logits: np.array([text == "the" for text in inputs])
    with serving(served) as client:
        assert [len(labels) for labels in client.post("/predict", inputs=["the", "good"])] == [0, 2]
        assert len(client.post("/predict", inputs="the", raw_scores=True)) == 2


def test_a_failure_is_no_200_and_logs_no_text(dense, capsys):
    def details(rows):
        raise RuntimeError(f"cannot read {rows}")

    with serving(replace(opened(dense)[1], details=details)) as client:
        assert client.refusal("/details", inputs="my secret")[0] == 500
        assert client.post("/predict", inputs="good")
    logged = capsys.readouterr().err
    assert "RuntimeError" in logged and "my secret" not in logged


def test_a_port_in_use_is_one_line(client, dense, capsys):
    assert main(["serve", str(dense.path), "--port", str(client.port)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"port {client.port}" in line and "already in use" in line


@pytest.mark.parametrize("exported", [False, True])
def test_a_stopped_server_finishes_its_requests_and_has_logged_only_its_address(dense, exported):
    command = ["-c", "from qresearch.cli.main import main; exit(main())", "serve", dense.path, "--variant", "int8"]
    if exported:
        command = ["-I", qr.export(dense, "out", "int8") / "serve.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command, "--port", "0"], **pipes) as server:
        try:
            address, port = server.stdout.readline().split()[-1].rsplit(":", 1)
            body = json.dumps({"inputs": "good good"}).encode()
            connection = http.client.HTTPConnection("127.0.0.1", int(port))
            connection.request("POST", "/details", body[:5], {"Content-Length": len(body)})
            Client(port)  # Once this is answered, the server has seen the first request too.
            server.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            connection.send(body[5:])
            answer = json.load(connection.getresponse())
            assert server.communicate(timeout=60) == ("", "") and server.returncode == 0
        finally:
            server.kill()
    assert address == "http://127.0.0.1" and [answer] == qr.load(dense, "int8").predict_details(["good good"])


def test_an_export_leaves_a_users_own_server(dense):
    folder = qr.export(dense, "out", "int8")
    (folder / "Dockerfile").write_text("FROM mine")
    assert qr.load(folder).predict(TEXTS), "it may be edited"
    checksums = json.loads((folder / "checksums.json").read_text())
    del checksums["serve.py"]
    (folder / "checksums.json").write_text(json.dumps(checksums))
    with pytest.raises(qr.InputError, match="serve.py, which may be your own"):
        qr.export(dense, "out", "int8", overwrite=True)


@contextmanager
def trained(parameters, test_page=""):
    model, served = opened(qr.run(**parameters | {"max_steps": 2, "quantize": "int8"}))
    with serving(served, test_page) as client:
        assert client.get("/info")["objective"] == model.about["objective"]
        yield model, client


@pytest.mark.slow
def test_an_embedder_gives_its_vectors_and_cuts_a_text_only_when_told(jobs):
    with trained(jobs["embedding"] | {"query_prompt": "a ", "document_prompt": "b "}) as (model, client):
        np.testing.assert_allclose(
            client.post("/embed", inputs=["good", "bad"]), model.encode(["good", "bad"]), atol=1e-6
        )
        vectors = InferenceClient(client.url, token="unused").feature_extraction("good", prompt_name="document")
        np.testing.assert_allclose(vectors, model.encode(["good"], "document"), atol=1e-6)
        (short,) = client.post("/embed", inputs="good", dimensions=3)
        assert len(short) == 3 and np.linalg.norm(short) == pytest.approx(1)
        long = "good " * 40
        status, message = client.refusal("/embed", inputs=["good", long])
        assert status == 413 and "Input 1 has more than the 16 tokens" in message
        np.testing.assert_allclose(client.post("/embed", inputs=long, truncate=True), model.encode([long]), atol=1e-6)
        assert client.refusal("/embed", inputs=long, truncate=True, truncation_direction="Left")[0] == 413
        assert client.refusal("/predict", inputs="good")[0] == 424


@pytest.mark.slow
def test_a_reranker_orders_its_texts(jobs):
    with trained(jobs["rerank"]) as (model, client):
        texts = ["good good", "bad", "the was"]
        logits = np.array(model.predict([("was", text) for text in texts]))
        ranks = client.post("/rerank", query="was", texts=texts, return_text=True)
        assert [(rank["index"], rank["text"]) for rank in ranks] == [(at, texts[at]) for at in np.argsort(-logits)]
        assert ranks[0]["score"] == pytest.approx(1 / (1 + np.exp(-logits.max())))
        assert client.post("/rerank", query="was", texts=texts, raw_scores=True)[0]["score"] == logits.max()
        assert len(client.post("/predict", inputs=PAIRS[0])) == 1 and len(client.post("/predict", inputs=PAIRS)) == 3
        assert client.refusal("/predict", inputs="alone")[0] == 422
        assert "reranker" in client.get("/info")["model_type"]


@pytest.mark.slow
def test_a_tagger_gives_entities(jobs):
    with trained(jobs["tagging"]) as (model, client):
        texts = ["\U0001f600 the good was bad " * 9, ""]
        expected = model.predict(texts)
        assert expected[0] and client.post("/entities", inputs=texts) == expected
        entities = InferenceClient(client.url, token="unused").token_classification(texts[0])
        assert [(entity.entity_group, entity.word) for entity in entities] == [
            (entity["label"], entity["text"]) for entity in expected[0]
        ]


MARKUP = "\U0001f600 <img src=x onerror=alert(1)> good <b>bad</b> &amp;"
# It types into the server's page as a user would, and copies what the two pages then show.
USER = f"""<meta charset="utf-8"><iframe src="/"></iframe><iframe src="/docs"></iframe><script type="module">
async function shown(frame, selector) {{
  while (!frames[frame].document.querySelector(selector)) await new Promise((done) => setTimeout(done, 50));
  return frames[frame].document.querySelector(selector);
}}
(await shown(0, "textarea")).value = {json.dumps(MARKUP)};
(await shown(0, "button")).click();
document.body.append(await shown(0, ".prediction"), (await shown(1, "pre")).parentNode);
</script>"""


@pytest.mark.slow
def test_in_a_browser_a_text_stays_text(jobs):
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-sync --user-data-dir=profile --virtual-time-budget=60000 --dump-dom"
    if os.geteuid() == 0:
        flags += " --no-sandbox"
    with trained(jobs["tagging"], USER) as (model, client):
        command = [program("chromium"), *flags.split(), f"{client.url}/test"]
        page = BeautifulSoup(subprocess.run(command, capture_output=True, timeout=120).stdout, "html.parser")
    prediction = page.find(class_="prediction")
    labels = [label.extract().text for label in prediction("small")]
    (entities,) = model.predict([MARKUP])
    assert entities and labels == [entity["label"] for entity in entities]
    assert prediction.text == MARKUP and not page(["img", "b"])
    assert f"curl {client.url}/entities" in page.main.text


@pytest.mark.slow
def test_a_question_is_answered_and_an_empty_one_refused(questions):
    with trained(questions) as (model, client):
        assert client.post("/details", inputs=PAIRS) == model.predict_details(PAIRS)
        assert [client.post("/details", inputs={"question": "was", "context": "good good"})] == model.predict_details(
            PAIRS[:1]
        )
        assert client.refusal("/details", inputs=["", "good"])[0] == 422
