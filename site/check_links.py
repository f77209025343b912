"""Fail if a page of the site in the given folder links to a file, a heading or an image that does not exist, or
loads anything from another site."""

import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


def broken(site: Path) -> Iterator[str]:
    links, anchors = {}, {}
    for file in site.resolve().rglob("*.html"):
        page = BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser")
        links[file] = {str(tag[name]) for name in ("href", "src") for tag in page.select(f"[{name}]")}
        anchors[file] = {tag["id"] for tag in page.select("[id]")}
        yield from (f"{file}: the formula {tag.text} was not drawn" for tag in page.select("span.math"))
        for tag in page.select("[src], link[rel=stylesheet]"):
            url = str(tag.get("src") or tag["href"])
            if urlsplit(url).netloc:
                yield f"{file}: it waits for {url}"
    if not links:
        yield f"{site} has no pages"
    for file, urls in links.items():
        for link in map(urlsplit, sorted(urls)):
            if link.scheme or link.netloc:
                continue
            target = (file.parent / unquote(link.path or file.name)).resolve()
            anchor = unquote(link.fragment)
            if (
                not target.exists()
                or target.suffix in (".md", ".ipynb")
                or (anchor and anchor not in anchors.get(target, ()))
            ):
                yield f"{file}: {link.geturl()}"


if __name__ == "__main__":
    sys.exit("\n".join(broken(Path(sys.argv[1]))) or None)
