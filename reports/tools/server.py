"""What `qresearch serve` costs beside `predict`: its start, latency, throughput, and memory over many requests.

    python -m reports.tools.server MODEL TASK [--variant int8] [--requests 100000]

MODEL is a classifier of single texts, and TASK has the test texts. The clients share the machine with the server. Each
sends one text to /predict on a connection that it keeps, and checks the best label against that of `predict`.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from urllib.request import urlopen

import psutil

import qresearch as qr

CLIENTS = 32
ROUNDS = 3
LONE_TEXTS = 300  # For each round of the latency.
MEMORY_READINGS = 10
HOST = "127.0.0.1"
_QRESEARCH = [sys.executable, "-c", "import sys; from qresearch.cli.main import main; sys.exit(main())"]


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int
    start_seconds: float
    start_cpu_seconds: float


def cpu_seconds(*processes: psutil.Process) -> float:
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)


@contextmanager
def started(arguments: list[str]) -> Iterator[Server]:
    began = time.perf_counter()
    with psutil.Popen([*_QRESEARCH, "serve", *arguments, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(process.stdout.readline().rpartition(":")[2])
            urlopen(f"http://{HOST}:{port}/health").close()
            yield Server(process, port, time.perf_counter() - began, cpu_seconds(process))
        finally:
            process.terminate()


@dataclass
class Load:
    """The seconds that each request took, and the number that were not answered with the expected label."""

    latencies: list[float]
    wrong: int = 0


async def client(port: int, rows: Iterator[tuple[str, str]], load: Load) -> None:
    """Bare HTTP: a client library would take more of the machine than the server does."""
    reader, writer = await asyncio.open_connection(HOST, port)
    for text, expected in rows:
        began = time.perf_counter()
        body = json.dumps({"inputs": text})
        headers = f"Host: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        answer = json.loads(await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1])))
        load.latencies.append(time.perf_counter() - began)
        if not head.startswith(b"HTTP/1.1 200") or (answer[0]["label"] if answer else None) != expected:
            load.wrong += 1
    writer.close()


def send(server: Server, rows: Iterator[tuple[str, str]], clients: int) -> Load:
    load = Load([])

    async def together() -> None:
        await asyncio.gather(*(client(server.port, rows, load) for _ in range(clients)))

    asyncio.run(together())
    return load


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def measure_start(arguments: list[str]) -> None:
    servers = []
    for _ in range(ROUNDS):
        with started(arguments) as server:
            servers.append(server)
    seconds = spread([server.start_seconds for server in servers], ".2f")
    cpu = spread([server.start_cpu_seconds for server in servers], ".2f")
    print(f"From start to /health: {seconds} s, and {cpu} CPU-seconds")


def measure_latency(server: Server, model: qr.Predictor, rows: list[tuple[str, str]]) -> None:
    alone, added = [], []
    for _ in range(ROUNDS):
        direct = []
        for text, _ in rows[:LONE_TEXTS]:
            began = time.perf_counter()
            model.predict([text])
            direct.append(time.perf_counter() - began)
        served = send(server, iter(rows[:LONE_TEXTS]), clients=1).latencies
        alone.append(1000 * statistics.median(direct))
        added.append(1000 * statistics.median(served) - alone[-1])
    print(f"Median latency: predict takes {spread(alone, '.2f')} ms, and the server adds {spread(added, '.2f')} ms")


def measure_throughput(server: Server, model: qr.Predictor, rows: list[tuple[str, str]]) -> None:
    def timed(work, *arguments) -> tuple[float, float]:
        """By the clock, and in CPU time, which includes that of the clients."""
        processes = psutil.Process(), server.process
        began, cpu_before = time.perf_counter(), cpu_seconds(*processes)
        work(*arguments)
        return time.perf_counter() - began, cpu_seconds(*processes) - cpu_before

    throughputs, shares, cpu_shares = [], [], []
    for _ in range(ROUNDS):
        direct, direct_cpu = timed(model.predict, [text for text, _ in rows])
        served, served_cpu = timed(send, server, iter(rows), CLIENTS)
        throughputs.append(len(rows) / served)
        shares.append(direct / served)
        cpu_shares.append(direct_cpu / served_cpu)
    print(f"Throughput with {CLIENTS} clients: {spread(throughputs, ',.0f')} texts a second")
    print(f"As a share of predict's on the list: {spread(shares, '.0%')}; by CPU time {spread(cpu_shares, '.0%')}")


def measure_endurance(server: Server, rows: list[tuple[str, str]], requests: int) -> None:
    endless = cycle(rows)
    answered, wrong, megabytes = 0, 0, []
    for _ in range(MEMORY_READINGS):
        load = send(server, islice(endless, requests // MEMORY_READINGS), CLIENTS)
        answered += len(load.latencies)
        wrong += load.wrong
        megabytes.append(f"{server.process.memory_info().rss / 1e6:.0f}")
    print(f"Of {requests:,} requests, {answered:,} were answered, {wrong:,} of them wrongly")
    print(f"The server's resident memory after each tenth: {', '.join(megabytes)} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("task")
    parser.add_argument("--variant")
    parser.add_argument("--texts", type=int, help="Use only so many of the test texts")
    parser.add_argument("--requests", type=int, default=100_000, help="For the test of memory; 0 leaves it out")
    given = parser.parse_args()

    model = qr.load(given.model, given.variant)  # Before torch is imported, so that it has the server's threads.
    texts = list(qr.load_task(given.task).splits["test"]["text"])
    random.Random(0).shuffle(texts)
    texts = texts[: given.texts]
    rows = list(zip(texts, model.predict(texts), strict=True))
    arguments = [str(model.folder)]
    print(f"{len(rows):,} texts. Each figure is the median of {ROUNDS} rounds, with their range.")
    measure_start(arguments)
    with started(arguments) as server:
        send(server, iter(rows[:LONE_TEXTS]), CLIENTS)  # To warm it up.
        measure_latency(server, model, rows)
        measure_throughput(server, model, rows)
        if given.requests:
            measure_endurance(server, rows, given.requests)


if __name__ == "__main__":
    main()
