"""The manual names only commands, flags, keys and pages that there are."""

import re
from pathlib import Path

import pytest

from lidc_agent.apps.definition import read_app
from lidc_agent.folder.settings import read_settings
from lidc_agent.matching.policyfile import read_policy
from lidc_agent.protocol.identity import Org
from lidc_agent.tomlfile import TomlFile
from tests.docs import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "keys/README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_lists_the_commands_as_they_are():
    assert reference.PAGE.read_text() == reference.text(), "run `python -m tests.docs.reference`"


def test_every_command_in_the_manual_exists_with_its_flags():
    known, seen = dict(reference.commands()), set()
    for page in PAGES:
        if page.name == "protocol.md":  # What is signed there begins with the same word.
            continue
        for line in re.findall(
            r"(?:^|`)lidc (?:--dir \S+ )?([a-z][^`\n#|;]*)", page.read_text(), re.MULTILINE
        ):
            words = ("lidc", *re.sub("'.*?'|\".*?\"", "", line).partition(" -- ")[0].split())
            command = known.get(words[:3]) or known.get(words[:2])
            assert command, f"{page.name}: lidc {line}"
            taken = {"--help", *(name for param in command.params for name in param.opts)}
            assert {word for word in words if word.startswith("--")} <= taken, f"{page.name}: lidc {line}"
            seen.add(words[1])
    assert {"init", "run", "find", "policy"} <= seen


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {target}#{anchor}"


@pytest.mark.parametrize("page", ["admins", "data", "policies", "apps", "tes"])
def test_the_example_files_are_read(page, tmp_path):
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert examples
    for text in (text for text in examples if "entry-points" not in text):
        path = tmp_path / ("uni-a.toml" if "[groups]" in text else "lab-b.toml")
        if text.startswith("[params]"):
            text = f'name = "x"\ncommand = ["cat", "{{reference}}", "{{reads}}"]\n{text}'
        text = 'key = "sha256:…"\n[accept]\n' * text.startswith("show") + text
        if is_booking := text.startswith("[accept.slurm]"):
            text = f'key = "sha256:…"\n{text}'
        text = text.replace("sha256:…", "sha256:" + "0" * 64)
        path.write_text(text)
        if page == "apps":
            read_app(path)
        elif page == "policies" or is_booking:
            read_policy(path, Org("uni-a", "sha256:" + "1" * 64))
        else:
            read_settings(TomlFile(path))
