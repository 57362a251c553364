"""The manual's examples, read from its pages and typed at a real shell."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.DOTALL | re.MULTILINE)
    return [text for written, text in fenced if written == language]


def script(page):
    return "".join(blocks(page, "sh"))


def quoted(page, heading):
    """The commands in the prose and the tables of one section, in order."""
    section = (DOCS / f"{page}.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"`(lidc [^`]*)`", section)


def filled(text, values):
    """With what a reader would put in. Each must occur, so that none outlives its example."""
    for written, meant in values.items():
        assert written in text, f"{written!r} is not in {text!r}"
        text = text.replace(written, meant)
    return text


def shell(site, text, folder=None):
    """Stops at the first command that fails. Returns stdout."""
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", text],
        cwd=folder or site.cwd,
        env=site.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{text}\n{done.stdout}{done.stderr}"
    return done.stdout
