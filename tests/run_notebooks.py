"""Run the source notebooks, or those under the given paths. With --save, store the lessons' outputs.

Each gets a process forked from this one, so torch is imported only once.
"""

import base64
import gc
import io
import logging
import multiprocessing
import os
import re
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "ORT_DISABLE_TELEMETRY": "1"}
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
LIBRARIES = """execnb.shell nbdev.clean peft transformers.trainer transformers.models.bert.modeling_bert datasets
    kernels matplotlib.pyplot matplotlib.backends.backend_svg scipy.stats sklearn.metrics onnx onnxruntime"""
ROOT = Path(__file__).resolve().parents[1] / "nbs"
LESSONS = ("data", "models", "native", "objectives", "quantization", "runs", "sparsity", "training")
LESSONS += ("tutorials", "index.ipynb")
PASSING = re.compile(r"/(tmp|home|root|Users)/|\b0x[0-9a-f]{6}|\d:\d\d:\d\d")  # Paths, addresses and times.


def compact(png):
    from PIL import Image

    picture, written = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB"), io.BytesIO()
    picture.quantize(128, Image.Quantize.MAXCOVERAGE).save(written, "png", optimize=True)
    return base64.b64encode(written.getvalue()).decode()


def worth_keeping(outputs):
    """Without the progress lines and warnings."""
    kept = [output for output in outputs if output.get("name") != "stderr"]
    for data in (output["data"] for output in kept if "image/png" in output.get("data", ())):
        data["image/png"] = compact("".join(data["image/png"]))
    return kept


def fault(path, save):
    """What is wrong with the notebook, if anything."""
    gc.freeze()  # Else each collection walks the libraries, and so copies their pages.
    from execnb.shell import CaptureShell
    from fastcore.nbio import read_nb, write_nb
    from nbdev.clean import clean_nb

    logging.getLogger("qresearch").setLevel("ERROR")
    notebook, shell = read_nb(path), CaptureShell(path)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    examples = "\n".join(cell.source for cell in cells if not re.match(r"# ?\| export", cell.source))
    if not re.search(r"\bassert\b|\b(test|assert)_\w+\(", examples):
        return "It asserts nothing."
    stored, is_lesson = (
        [bool(cell.outputs) for cell in cells],
        any(part in LESSONS for part in path.relative_to(ROOT).parts),
    )
    try:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            shell.run_all(notebook, exc_stop=True)
    except Exception:
        return shell.prettytb()
    for cell in cells:
        cell.outputs = worth_keeping(cell.outputs) if is_lesson else []
        if passing := PASSING.search(re.sub(r"'image/png': '.*?'", "", str(cell.outputs))):
            return f"An output has {passing[0]!r}, which would change with each run."
    if save:
        clean_nb(notebook, allowed_cell_metadata_keys=["tags"])
        write_nb(notebook, path)
    elif stored != [bool(cell.outputs) for cell in cells]:
        return "Its stored outputs are out of date. Run `make lessons`."


if __name__ == "__main__":
    places = [Path(name).resolve() for name in sys.argv[1:] if name != "--save"] or [ROOT / "api"]
    paths = [path for path in sorted(ROOT.rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts]
    paths = [path for path in paths if any(path.is_relative_to(place) for place in places)]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HF_ASSETS_CACHE"] = cache
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        context.set_forkserver_preload(LIBRARIES.split())
        with context.Pool(min(4, os.cpu_count() or 1), maxtasksperchild=1) as pool:
            faults = pool.map(partial(fault, save="--save" in sys.argv), paths, 1)
    failed = [f"{path}: {found}" for path, found in zip(paths, faults, strict=True) if found]
    print(*failed, f"notebooks: {len(paths) - len(failed)} passed, {len(failed)} failed", sep="\n")
    sys.exit(bool(failed) or not paths)
