"""Make the site in build/site. Its pages are the repository's own files, at the same paths, so their links work."""

import inspect
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from fastcore.nbio import write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.showdoc import show_doc
from search_index import complete_index

import qresearch

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "build/site-source"
SITE = ROOT / "build/site"
API = ROOT / "nbs/api"
# A chapter has a folder's notebooks: first those named, in that order, and then the rest.
CHAPTERS = {
    "A run": ("runs", "entry request resolve defaults spec train prune quantize measure runner identity store"),
    "Shrinking": ("studies/shrink", "package budget drop candidates schedule trials standings"),
    "Pruning": ("sparsity", "masks calibration oneshot schedules callback structured census pruning"),
    "Quantization": ("quantization", "grids gptq activations schemes vocabulary bnb"),
    "The native engine": ("backends/native", "sparse_matmul packing encoder file build backend"),
    "Serving": ("serving", "model tokens windows classes abstention cascade"),
    "Training": ("training", "fit arguments trainer head_start distillation students probes plugin monitor"),
    "Models": ("models", "tokens attention networks heads adapters static embbert tiny compact"),
    "Objectives": (
        "objectives",
        "base parts/rows parts/head parts/loss parts/answers parts/scores classification regression metrics linear",
    ),
    "Data": ("data", "task splits columns labels unlabelled"),
}
QUALIFIERS = r"(?<![\w`/])(?:[a-z_]+\.)+(?=[A-Z]|ndarray)"  # Stripped from signatures: torch.Tensor becomes Tensor.
SCREEN_LINES = 36  # A longer cell would push the prose off the screen, so it starts folded.
TUTORIALS = [f"nbs/tutorials/{name}.ipynb" for name in ("from_names", "by_hand", "own_method")] + ["nbs/index.ipynb"]
REPORT_LINKS = '<nav class="qresearch"><a href="../index.html">Home</a> / <a href="../gallery.html">Reports</a></nav>'
COPY_BUTTONS = '<script src="../copy_buttons.js"></script>'


def write(page: str, text: str) -> str:
    file = SOURCE / page
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return page


def titled(title: str, body: str) -> str:
    return f"---\ntitle: {json.dumps(title)}\n---\n\n{body}\n"


def with_github_anchor(heading: re.Match[str]) -> str:
    "Pandoc would keep a heading's dots in its anchor. GitHub drops them, and our links are written for GitHub."
    anchor = re.sub(r"[^\w\- ]", "", heading[1].lower()).replace(" ", "-")
    return f"{heading[0]} {{#{anchor}}}"


def copy_markdown(path: str, page: str | None = None) -> str:
    title, _, body = (ROOT / path).read_text(encoding="utf-8").partition("\n")
    body = re.sub(r"^##+ (.*\..*)$", with_github_anchor, body, flags=re.MULTILINE)
    return write(page or path, titled(title.removeprefix("# "), body.replace("../README.md", "../index.md")))


def fold(cell: Any, summary: str, state: str) -> None:
    cell.source = f"#| code-fold: {state}\n#| code-summary: {summary}\n{cell.source}"


def for_reading(cell: Any) -> None:
    "nbdev would hide the library's own code, which is what a lesson is about. Only long cells start folded."
    if cell.cell_type != "code":
        return
    if "default_exp" in cell.directives_:
        del cell["source"]
    elif re.fullmatch(r"(\s*(import .*|from .* import (\([^)]*\)|.*))\n?)+", cell.source):
        fold(cell, "Imports" if "export" in cell.directives_ else "Imports for the examples", "true")
    elif "export" in cell.directives_:
        names = ", ".join(re.findall(r"^(?:def|class) ([^_]\w*)", cell.source, re.MULTILINE))
        summary = f"The library's code: {names}" if names else "The library's code"
        fold(cell, json.dumps(summary), "show" if cell.source.count("\n") < SCREEN_LINES else "true")


def without_widgets(cell: Any) -> None:
    "Quarto takes any HTML output for a widget, and loads RequireJS and jQuery from a CDN for it. Markdown needs none."
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        if "text/html" in data:
            data["text/markdown"] = ["`````{=html}\n", *data.pop("text/html"), "\n`````\n"]


def copy_notebook(path: Path) -> str:
    processor = NBProcessor(path, [FrontmatterProc, for_reading, without_widgets])
    processor.process()
    file = SOURCE / path.relative_to(ROOT)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_nb(processor.nb, file)
    return path.relative_to(ROOT).as_posix()


def chapter(folder: str, first: str) -> list[Path]:
    named = [API / folder / f"{name}.ipynb" for name in first.split()]
    return named + [
        path for path in sorted((API / folder).rglob("[!.]*.ipynb")) if path not in named and is_source(path)
    ]


def is_source(path: Path) -> bool:
    return ".ipynb_checkpoints" not in path.parts


def heading(path: Path) -> list[str]:
    "A notebook's title, and the question that it answers."
    lines = json.loads(path.read_text(encoding="utf-8"))["cells"][0]["source"]
    without_links = [re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", line) for line in lines[:2]]  # They start from its folder.
    return [line.lstrip("#> ").strip() for line in without_links]


def contents(paths: list[Path]) -> str:
    return "\n".join("- [{1}]({0}). {2}".format(path.relative_to(ROOT).as_posix(), *heading(path)) for path in paths)


def described(name: str, value: Any, level: int) -> Iterator[str]:
    "The signature and docstring of a function, or of a class and its methods."
    shown = show_doc(value, name=name, title_level=level)._repr_markdown_().partition(name)[2]
    if inspect.isclass(value):  # nbdev shows its constructor, as a function.
        shown = shown.replace("\ndef ", "\nclass ", 1).replace(")->None:", "):", 1)
        if not value.__doc__:  # It would show that of a base class, such as pydantic's.
            shown = shown.partition("\n```\n")[0] + "\n```"
    anchor = f" {{#{name}}}" if name.startswith("qr.") else ""  # `run` and `Run` need different ids.
    yield f"{'#' * level} {name}{anchor}"
    yield re.sub(r"\n(\w+)\n-+\n", r"\n**\1**\n\n", re.sub(QUALIFIERS, "", shown))
    if not inspect.isclass(value):
        return
    for key, member in vars(value).items():
        if not key.startswith("_") and inspect.isfunction(getattr(member, "fget", member)):
            yield from described(f"{name}.{key}", member, level + 1)


def module_section(module: ModuleType, notebook: Path, is_lesson: bool) -> Iterator[str]:
    public = [getattr(qresearch, name) for name in qresearch.__all__]
    yield f"## {module.__name__.split('.', 2)[-1]}"
    yield f"See [the lesson](../{notebook.relative_to(ROOT).as_posix()})." if is_lesson else module.__doc__ or ""
    for name in module.__all__:
        value = getattr(module, name)
        if not (inspect.isfunction(value) or inspect.isclass(value)):
            continue
        if any(value is each for each in public):
            yield f"[`qr.{name}`](index.md#qr.{name}) is defined here."
        else:
            yield from described(name, value, 3)


def api_pages(lessons: list[Path]) -> Iterator[str]:
    lead = "These names keep working in later releases. The modules on the other pages may change."
    names = sorted(qresearch.__all__, key=str.lower)
    parts = (part for name in names for part in described(f"qr.{name}", getattr(qresearch, name), 2))
    yield write("api/index.md", titled("import qresearch as qr", "\n\n".join([lead, *parts])))
    for folder in sorted(path for path in API.iterdir() if path.is_dir() and is_source(path)):
        sections = []
        for notebook in filter(is_source, sorted(folder.rglob("*.ipynb"))):
            if "default_exp" not in notebook.read_text(encoding="utf-8"):  # A lesson that exports nothing.
                continue
            name = ".".join(notebook.relative_to(API).with_suffix("").parts).removesuffix(".package")
            sections += module_section(import_module(f"qresearch.{name}"), notebook, notebook in lessons)
        yield write(f"api/{folder.name}.md", titled(f"qresearch.{folder.name}", "\n\n".join(sections)))


def copy_report(name: str) -> None:
    "With links back to the site, and buttons that copy its commands."
    page = (ROOT / f"reports/{name}.html").read_text(encoding="utf-8")
    page = page.replace("<body>", f"<body>{REPORT_LINKS}").replace("</body>", f"{COPY_BUTTONS}</body>")
    write(f"reports/{name}.html", page)


def gallery() -> str:
    sys.path.append(str(ROOT))  # reports/ is not installed.
    reports = import_module("reports.make").REPORTS
    for name in reports:
        copy_report(name)
    for picture in (ROOT / "reports").glob("*.svg"):
        shutil.copy(picture, SOURCE / "reports")
    rows = (f"| [{name}](reports/{name}.html) | {entry.about} |" for name, entry in reports.items())
    return write("gallery.md", titled("Reports", "\n".join(["| Report | What it shows |", "| --- | --- |", *rows])))


def manual_pages() -> list[str]:
    "In the order of the README's table."
    table = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Manual")[2]
    return list(dict.fromkeys(re.findall(r"\(((?:docs/)?\w+\.md)", table)))


def main(quarto: str, *only: str) -> None:
    "Render all pages, or `only` these. The README is index.md."
    for folder in (SOURCE, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "site", SOURCE, ignore=shutil.ignore_patterns("*.py", "*.md", "__pycache__"))
    shutil.copy(ROOT / "LICENSE", SOURCE)
    copy_markdown("README.md", "index.md")
    gallery()
    chapters = {title: chapter(*where) for title, where in CHAPTERS.items()}
    listing = "\n\n".join(f"## {title}\n\n{contents(paths)}" for title, paths in chapters.items())
    sidebars = {
        "Tutorials": [copy_notebook(ROOT / path) for path in TUTORIALS],
        "Manual": [copy_markdown(path) for path in manual_pages()],
        "Lessons": [write("lessons.md", titled("Lessons", listing))]
        + [{"section": title, "contents": list(map(copy_notebook, paths))} for title, paths in chapters.items()],
        "API": list(api_pages([path for paths in chapters.values() for path in paths])),
    }
    settings = yaml.safe_load((SOURCE / "_quarto.yml").read_text(encoding="utf-8"))
    settings["website"]["sidebar"] = [
        {"title": title, "collapse-level": 1, "contents": pages} for title, pages in sidebars.items()
    ]
    write("_quarto.yml", yaml.safe_dump(settings))
    for target in [SOURCE / page for page in only] or [SOURCE]:
        subprocess.run([quarto, "render", target], check=True)
    complete_index(SITE)


if __name__ == "__main__":
    main(*sys.argv[1:])
