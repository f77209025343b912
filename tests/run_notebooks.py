"""Run every source notebook with nbdev. Each gets a process forked from this one, so torch is imported only once."""

import gc
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "ORT_DISABLE_TELEMETRY": "1"}
LIBRARIES = """nbdev.test peft transformers.trainer transformers.models.bert.modeling_bert datasets kernels
    matplotlib.figure matplotlib.backends.backend_svg scipy.stats sklearn.metrics onnx onnxruntime"""


def passes(path):
    gc.freeze()  # Else each collection walks the libraries, and so copies their pages.
    from nbdev.test import test_nb

    return test_nb(path)[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HF_ASSETS_CACHE"] = cache
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        context.set_forkserver_preload(LIBRARIES.split())
        root = Path(__file__).parents[1] / "nbs" / "api"
        paths = [path for path in sorted(root.rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts]
        with context.Pool(min(4, os.cpu_count() or 1), maxtasksperchild=1) as pool:
            failed = [path for path, passed in zip(paths, pool.map(passes, paths, 1), strict=True) if not passed]
    print(f"notebooks: {len(paths) - len(failed)} passed, {len(failed)} failed", *failed, sep="\n")
    sys.exit(bool(failed) or not paths)
