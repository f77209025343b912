"""Kill runs at random moments, resume them, and compare with uninterrupted ones: `python tests/kills.py 20`."""

import gc
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from forks import processes

KINDS = {
    "dense": {},
    "gradual": {"sparsity": 0.7, "baseline": False},
    "rigl": {"sparsity": 0.7, "baseline": False, "pruning": "rigl"},
    "lora": {"method": "lora"},
}


def _work(function, parameters, log):
    """Call `qr.<function>`, and note in `log` the folder and number of each step that is trained."""
    import qresearch as qr
    from qresearch.objectives import metrics
    from qresearch.runs import scoring
    from qresearch.training import monitor
    from qresearch.training.trainer import RaggedTrainer

    def noting(self, *arguments):
        with open(log, "a") as file:
            file.write(f"{Path(self.args.output_dir).name} {self.state.global_step}\n")
        return training_step(self, *arguments)

    training_step, RaggedTrainer.training_step = RaggedTrainer.training_step, noting
    monitor.CHECKPOINT_SECONDS, scoring.PASSES, scoring.LONE_ROWS, metrics.RESAMPLES = 0.1, 1, 3, 50
    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stderr = open(f"{log}.stderr", "w")  # noqa: SIM115
    getattr(qr, function)(**parameters)


def started(function, parameters, log):
    Path(log).write_text("")
    (process := processes().Process(target=_work, args=(function, parameters, log))).start()
    return process


def steps_in(log):
    return [(name, int(step)) for name, step in map(str.split, Path(log).read_text().splitlines())]


def _to_the_end(parameters, out):
    """The steps that it trained, and the seconds from its first event to its last."""
    from qresearch.training.events import working_seconds

    (process := started("run", parameters | {"out": out}, log := out.with_suffix(".log"))).join()
    assert process.exitcode == 0, Path(f"{log}.stderr").read_text()
    return [step for _, step in steps_in(log)], working_seconds(out / "events.jsonl")


def _contents(out):
    import qresearch as qr
    from qresearch.config.files import weight_files

    result = qr.open_run(out).result
    files = [*out.glob("predictions/*"), *(file for name in result["variants"] for file in weight_files(out / name))]
    found = {str(file.relative_to(out)): file.read_bytes() for file in files}
    return (
        found,
        result["training"]["evaluations"],
        {name: each["metrics"] for name, each in result["variants"].items()},
    )


def kill_and_resume(parameters, folder, chance, signals):
    """One interrupted run for each of `signals`. Yields where each was stopped."""
    steps, seconds = _to_the_end(parameters, whole := folder / "whole")
    for index, sign in enumerate(signals):
        out = folder / f"killed-{index}"
        process = started("run", parameters | {"out": out}, out.with_suffix(".first"))
        while not (out / "events.jsonl").exists() and process.is_alive():
            time.sleep(0.002)
        time.sleep(chance.uniform(0, seconds))
        if process.is_alive():
            os.kill(process.pid, sign)
        process.join()
        saved = [int(found.name[5:]) for found in out.glob("checkpoints/step-*")]
        kept = len(steps) if (finished := (out / "result.json").exists()) else max(saved, default=0)
        made = sorted(found.parent.name for found in out.glob("*/qresearch.json"))
        assert _to_the_end(parameters, out)[0] == steps[kept:], "steps before the last checkpoint were done again"
        assert _contents(out) == _contents(whole) and not list(out.rglob(".partial-*"))
        trained = len(steps_in(out.with_suffix(".first")))
        yield (
            None if finished else f"{sign.name} after {trained} of {len(steps)} steps, checkpoint {kept}, saved {made}"
        )


def main(count):
    os.environ |= {"OMP_NUM_THREADS": "1"}
    from qresearch.models.toys import save_toy

    with tempfile.TemporaryDirectory() as name:
        shared = {
            "task": "sample",
            "model": save_toy(Path(name, "toy")),
            "epochs": 8,
            "lr": 3e-3,
            "quantize": "int8,nf4",
        }
        chance, signals = random.Random(0), [signal.SIGKILL] * 3 + [signal.SIGINT]
        for kind, more in KINDS.items():
            (folder := Path(name, kind)).mkdir()
            kills = kill_and_resume(shared | more, folder, chance, signals * count)
            for _, where in zip(range(-(-count // len(KINDS))), filter(None, kills), strict=False):
                print(f"{kind}: {where}: the same files", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
