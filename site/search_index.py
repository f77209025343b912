"""Complete Quarto's search index. It lacks the reports, and the tables, lists and code above a page's first heading."""

import json
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup, Tag


def read_page(file: Path) -> BeautifulSoup:
    return BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser")


def words(part: Tag) -> str:
    return " ".join(part.get_text(" ").split())


def opening(file: Path) -> str:
    "The text of a page outside its sections, which have entries of their own."
    (main,) = read_page(file).select("main")
    for part in main.select("#title-block-header, section.level2"):
        part.extract()
    return words(main)


def report_entry(site: Path, file: Path) -> dict[str, Any]:
    parts = read_page(file).select("div.qresearch")
    title = words(parts[0].select("h1")[0])
    href = file.relative_to(site).as_posix()
    text = " ".join(map(words, parts))
    return {"objectID": href, "href": href, "title": title, "section": "", "text": text, "crumbs": ["Reports", title]}


def complete_index(site: Path) -> None:
    index = site / "search.json"
    entries = json.loads(index.read_text(encoding="utf-8"))
    by_address = {entry["href"]: entry for entry in entries}
    for entry in entries:
        page = entry["href"].partition("#")[0]
        if page not in by_address:  # Quarto made no entry for an opening in which it saw no text.
            by_address[page] = entry | {"objectID": page, "href": page, "section": ""}
    for href, entry in by_address.items():
        if "#" not in href:
            entry["text"] = opening(site / href)
    reports = [report_entry(site, file) for file in sorted((site / "reports").glob("*.html"))]
    index.write_text(json.dumps([*by_address.values(), *reports]), encoding="utf-8")
