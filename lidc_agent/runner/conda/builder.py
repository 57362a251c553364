"""Installs a locked conda environment. The runner starts a copy of this file in a sandbox or pod, and never imports it.

    python builder.py FOLDER LOCK PREFIX

FOLDER has the lock and its packages. Beside this file is a copy of py-rattler, since a pod's image has none. There is
no network. The last thing written is PREFIX/.lidc/activate, which runs a command in the environment.
"""

import asyncio
import ctypes
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

if TYPE_CHECKING:
    from rattler import RepoDataRecord

# The runner takes this exit status to mean that another cluster may do better.
UNFIT_MACHINE = 75
SHELL = shutil.which("bash") or "/bin/sh"
ACTIVATE = """\
# Packages' scripts are written for bash, which not every image has.
if [ -z "${{LIDC_IN_BASH-}}" ] && command -v bash >/dev/null; then LIDC_IN_BASH=1 exec bash "$0" "$@"; fi
unset LIDC_IN_BASH
export CONDA_PREFIX={prefix} CONDA_DEFAULT_ENV={prefix} CONDA_SHLVL=1 PATH={prefix}/bin:"$PATH"
# What the cluster has set for its own Python and R would shadow these packages.
unset PYTHONHOME PYTHONPATH R_HOME R_LIBS R_LIBS_SITE
{exports}
# In a function, so that the scripts do not see the command. What they print is no part of its output.
lidc_activate() {{
    for lidc_script in {prefix}/etc/conda/activate.d/*.sh; do
        [ ! -f "$lidc_script" ] || . "$lidc_script"
    done
}}
lidc_activate >&2 </dev/null
exec "$@"
"""


class Failure(Exception):
    def __init__(self, reason: str, status: int = 1) -> None:
        super().__init__(reason)
        self.status = status


def listed_files(lock: str, folder: Path) -> list[Path]:
    """The lock is saved with the results as the record of what ran, so the files must be those that it lists."""
    paths = []
    for url, digest in re.findall(
        r"^(?:# pip \S+ @ )?([^#\s][^#\n]*)#(?:sha256=)?([0-9a-f]{64})$", lock, re.M
    ):
        path, found = folder / unquote(url).rpartition("/")[2], hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(2**20):
                found.update(chunk)
        if found.hexdigest() != digest:
            raise Failure(
                f"{path.name} does not match its hash in the lock; send it again with `lidc conda put --refresh`"
            )
        paths.append(path)
    if not paths or set(paths) != set(folder.iterdir()):
        raise Failure("its packages are not those of its lock; make it with `lidc conda put`")
    return paths


def check_glibc(records: "list[RepoDataRecord]") -> None:
    from rattler import Version, VersionSpec

    glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[-1]
    for record in records:
        for name, _, wanted in (need.partition(" ") for need in record.depends):
            if name == "__glibc" and wanted and not VersionSpec(wanted).matches(Version(glibc)):
                raise Failure(
                    f"{record.name.normalized} needs glibc {wanted}, and this cluster has {glibc}; "
                    f"solve it again with CONDA_OVERRIDE_GLIBC={glibc}",
                    UNFIT_MACHINE,
                )


async def link(archives: list[Path], prefix: Path) -> "list[RepoDataRecord]":
    try:
        import rattler
    except ImportError as error:
        raise Failure(f"this cluster's Python cannot load the installer ({error})", UNFIT_MACHINE) from None
    records = [await rattler.RepoDataRecord.from_package_archive(path) for path in archives]
    check_glibc(records)
    # On the prefix's own mount, so that files are linked from it and not copied.
    cache = prefix / ".lidc-unpacked"
    # It fetches nothing, but its usual HTTP client cannot even be made in an image that has no CA certificates.
    client = rattler.Client.from_config(rattler.Config.from_toml("tls-no-verify = true"))
    await rattler.install(
        records, prefix, cache, execute_link_scripts=False, show_progress=False, client=client
    )
    shutil.rmtree(cache)
    return records


def run(command: list[str], what: str, variables: dict[str, str] | None = None) -> None:
    env = os.environ | (variables or {})
    if status := subprocess.run(command, env=env, stdin=subprocess.DEVNULL).returncode:
        raise Failure(f"{what} failed with exit code {status}")


def run_post_link_scripts(records: "list[RepoDataRecord]", prefix: Path, activated: list[str]) -> None:
    """py-rattler would go on after a script has failed, and leave an environment that lacks something."""
    for record in records:
        name = record.name.normalized
        if (script := prefix / "bin" / f".{name}-post-link.sh").exists():
            variables = {
                "PREFIX": str(prefix),
                "PKG_NAME": name,
                "PKG_VERSION": str(record.version),
                "PKG_BUILDNUM": str(record.build_number),
            }
            run(
                [*activated, SHELL, str(script)],
                f"the post-link script of {name}, which has no network,",
                variables,
            )


def activation(lock: str, prefix: Path) -> str:
    variables: dict[str, str] = {}
    for path in sorted(prefix.glob("etc/conda/env_vars.d/*.json")):
        variables |= json.loads(path.read_bytes())
    variables |= {name: json.loads(text) for name, text in re.findall(r"^# variable (\w+)=(.*)$", lock, re.M)}
    exports = "\n".join(f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items())
    return ACTIVATE.format(prefix=shlex.quote(str(prefix)), exports=exports)


def build(folder: Path, lock_name: str, prefix: Path) -> None:
    lock = (folder / lock_name).read_text(encoding="utf-8")
    paths = listed_files(lock, folder / "packages")
    records = asyncio.run(link([path for path in paths if path.suffix != ".whl"], prefix))
    (ours := prefix / ".lidc").mkdir(exist_ok=True)
    (ours / "activate.new").write_text(activation(lock, prefix), encoding="utf-8")
    activated = [SHELL, str(ours / "activate.new")]
    run_post_link_scripts(records, prefix, activated)
    python = prefix / "bin/python"
    if wheels := [str(path) for path in paths if path.suffix == ".whl"]:
        options = ["--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check", "--quiet"]
        run([*activated, str(python), "-m", "pip", "--isolated", "install", *options, *wheels], "pip install")
    if python.exists():
        # Jobs cannot write here, so each would compile what it imports anew. A file that does not compile is no fault.
        libraries = {str(path.resolve()) for path in prefix.glob("lib/python[0-9]*/site-packages")}
        subprocess.run([python, "-m", "compileall", "-q", "-x", "/tests?/", *libraries], capture_output=True)
    (ours / "activate.new").replace(ours / "activate")
    # After a power cut, a prefix that is recorded as built must be whole.
    if ctypes.CDLL(None, use_errno=True).syncfs(os.open(prefix, os.O_RDONLY)):
        raise Failure(f"its files could not be written ({os.strerror(ctypes.get_errno())})", UNFIT_MACHINE)


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    status = 0
    try:
        build(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    except Exception as error:
        print(f"lidc-conda: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
        status = error.status if isinstance(error, Failure) else 1
    os._exit(status)  # py-rattler can crash an interpreter that shuts down in the usual way.


if __name__ == "__main__":
    main()
