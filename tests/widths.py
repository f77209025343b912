"""Measure pages in Chromium, at a phone's width and a laptop's: `python tests/widths.py FOLDER` checks all in a folder.

No page may be wider than the screen, and every figure must be drawn. On a laptop no table scrolls. On a phone a
report's headline table does not, and one that does keeps its first column and has a shadow at its edge.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from html import escape, unescape
from pathlib import Path

PHONE, LAPTOP = 360, 1280
BROWSER = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
PAGES_AT_ONCE = 40  # Each is a frame of one page, and all stay in memory until that has been read.
FLAGS = """--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update
    --disable-sync --hide-scrollbars --allow-file-access-from-files --dump-dom"""
SCRIPT = """
function* tableFaults(table, isPhone) {
  const box = table.closest(".scroll") ?? table, first = table.querySelector("tbody tr > *");
  if (!first || box.scrollWidth <= box.clientWidth + 1) return;
  const name = `the table "${table.querySelector("tr").innerText.replace(/\\s+/g, " ").trim()}"`;
  if (!isPhone || box.matches(".verdict + *")) {
    yield `${name} is ${box.scrollWidth - box.clientWidth} px too wide`;
    return;
  }
  const left = first.getBoundingClientRect().left;
  box.scrollLeft = box.scrollWidth;
  if (Math.abs(first.getBoundingClientRect().left - left) > 1) yield `${name} loses its first column`;
  if (first.offsetWidth > box.clientWidth / 2) yield `${name} is half hidden by its first column`;
  if (!getComputedStyle(box).backgroundImage.includes("gradient")) yield `${name} does not show that it scrolls`;
}

function* pageFaults(page, isPhone) {
  const root = page.documentElement;
  if (!page.body.innerText.trim()) yield "the page is empty";
  if (root.scrollWidth > root.clientWidth) yield `the page is ${root.scrollWidth - root.clientWidth} px too wide`;
  for (const image of page.images) {
    if (!image.naturalWidth) yield `the figure "${image.alt}" is not drawn`;
  }
  for (const table of page.querySelectorAll("table")) yield* tableFaults(table, isPhone);
}

function frameFaults(frame) {
  frame.contentDocument.querySelectorAll("details").forEach(folded => folded.open = true);
  return [LAPTOP, PHONE].flatMap(width => {
    frame.width = width;
    frame.getBoundingClientRect();
    return [...pageFaults(frame.contentDocument, width == PHONE)].map(fault => `at ${width} px ${fault}`);
  });
}

onload = () => seen.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frameFaults));
"""


def _in_chromium(files):
    frames = "".join(f'<iframe width="{LAPTOP}" src="{escape(file.resolve().as_uri())}"></iframe>' for file in files)
    script = f"<script>const PHONE = {PHONE}, LAPTOP = {LAPTOP};{SCRIPT}</script>"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        page = Path(scratch, "frames.html")
        page.write_text(f'<meta charset="utf-8">{frames}<pre id="seen"></pre>{script}', encoding="utf-8")
        command = [BROWSER, *FLAGS.split(), f"--user-data-dir={scratch}/profile", page.as_uri()]
        if os.geteuid() == 0:
            command.append("--no-sandbox")
        shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True)
    return json.loads(unescape(re.search(r'<pre id="seen">(.*?)</pre>', shown.stdout)[1]))


def width_faults(files):
    """For each of `files`, what is wrong with it."""
    faults = {}
    for start in range(0, len(files), PAGES_AT_ONCE):
        batch = files[start : start + PAGES_AT_ONCE]
        faults.update(zip(batch, _in_chromium(batch), strict=True))
    return faults


if __name__ == "__main__":
    pages = sorted(Path(sys.argv[1]).rglob("*.html"))
    if not BROWSER or not pages:
        sys.exit(f"This needs Chromium, and pages in {sys.argv[1]}.")
    lines = [f"{page}: {fault}" for page, faults in width_faults(pages).items() for fault in faults]
    print(*lines, f"widths: {len(pages)} pages, {len(lines)} faults", sep="\n")
    sys.exit(bool(lines))
