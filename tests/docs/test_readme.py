"""What a new user does first: install the package away from the checkout, and run the README's commands."""

import gzip
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import suppress
from pathlib import Path

import pytest

from tests.requirements import need_program

ROOT = Path(__file__).parents[2]
INSTALL, OWN_WORK, TWO_ORGS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
# The build tool and the dependencies are borrowed from the tests' own environment.
PACKAGES = ("lidc_agent", "snakemake_executor_plugin_lidc")
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")
pytestmark = pytest.mark.xdist_group("readme")


class Home:
    """An empty home folder with a venv of its own."""

    def __init__(self, root):
        self.root = root
        venv.create(root / "venv", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": root / "venv"}))
        # A path in a .pth file brings none of its own .pth files, so an editable install stays out.
        (self.packages / "borrowed.pth").write_text(
            "\n".join(path for path in sys.path if path.endswith("-packages"))
        )
        self.env = {
            "HOME": str(root),
            "TMPDIR": str(root),
            "LANG": "C.UTF-8",
            "PATH": f"{root / 'venv/bin'}:{os.defpath}",
        }

    def bash(self, script, *arguments):
        command = ["bash", "-euo", "pipefail", "-c", script, "bash", *map(str, arguments)]
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                command, cwd=self.root, env=self.env, stdout=output, stderr=output, start_new_session=True
            )
            try:
                status = process.wait(timeout=200)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            text = output.read()
        assert status == 0, text
        return text

    def install(self, source):
        self.bash('python -m pip install --no-compile --ignore-installed "$@"', *OFFLINE, source)
        found = self.bash("python -c 'import lidc_agent; print(lidc_agent.__file__)'")
        assert Path(found.strip()).is_relative_to(self.packages)
        return self


def files(package):
    found = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(package)) for path in found}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Of the files as they are now, committed or not."""
    root, git = tmp_path_factory.mktemp("repository"), need_program("git")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, root / package)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, root)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*author, "commit", "--message=All")):
        subprocess.run([git, *words], cwd=root, check=True, capture_output=True)
    return root


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    root = tmp_path_factory.mktemp("home")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", root, repository], check=True
    )
    [wheel] = root.glob("*.whl")
    return Home(root).install(wheel)


@pytest.fixture
def from_git(repository, tmp_path):
    return Home(tmp_path).install(f"git+{repository.as_uri()}")


@pytest.mark.parametrize("source", ["from_wheel", pytest.param("from_git", marks=pytest.mark.long)])
def test_an_install_has_every_file_and_runs_the_demo(source, request):
    home = request.getfixturevalue(source)
    for package in PACKAGES:
        assert files(home.packages / package) == files(ROOT / package) != set()
    installed = files(home.packages / "lidc_agent")
    assert {"apps/shipped/BLAST.toml", "trust/schema.lvs", "web/static/index.html", "py.typed"} <= installed
    install, demo = INSTALL.splitlines()
    assert install.endswith("pip install .")
    assert "completed on inst-c/bio" in home.bash(demo)


def test_the_first_commands_are_ones_that_the_manuals_tests_run():
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("commands", "snakemake"))
    assert set(OWN_WORK.splitlines()) <= set(pages.splitlines())


def test_two_orgs_run_a_job_as_the_readme_says(from_wheel):
    # `wait` comes back only if the README has stopped both agents.
    assert "Completed on lab-b/bio" in from_wheel.bash(f"{TWO_ORGS}wait")
    [result] = from_wheel.root.glob("*/results/numbers.txt.gz")
    assert gzip.decompress(result.read_bytes()) == (result.parents[1] / "numbers.txt").read_bytes()
    assert gzip.decompress((result.parent / "two/few.txt.gz").read_bytes()).split()[-1] == b"10"
