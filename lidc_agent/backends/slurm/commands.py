"""Runs Slurm's commands, and reads the values that several of them print."""

import asyncio
import os
import re

from lidc_agent.errors import LidcError

TIMEOUT_S = 120.0
# A job inherits these from sbatch. Others, such as SBATCH_*, would change what the commands do.
_PASSED = ("PATH", "HOME", "USER", "LOGNAME", "SLURM_CONF", "SLURM_CONF_SERVER", "LD_LIBRARY_PATH")
_FORMATS = {"LC_ALL": "C", "SLURM_TIME_FORMAT": "%s"}
# At MaxJobCount, sbatch says this and goes on trying for two minutes.
_RETRYING = b"sleeping and retrying"
# Errors that are no fault of the job or of the settings, and that pass.
_PASSING = re.compile(
    r"unable to contact|timed out|zero bytes|connection (refused|reset|failure)|standby mode|temporarily|queue full"
    r"|submissions disabled|protocol authentication|munge|partition not available|SubmitJob|MaxSubmit"
    r"|rate limit exceeded|try again|message (send|receive) failure",
    re.IGNORECASE,
)


class SlurmError(LidcError):
    @property
    def is_passing(self) -> bool:
        return bool(_PASSING.search(str(self)))


async def run(*argv: str) -> str:
    env = {name: os.environ[name] for name in _PASSED if name in os.environ} | _FORMATS
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *argv, env=env, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        raise SlurmError(f"{argv[0]} cannot be run: {error.strerror}") from None
    assert process.stdout
    try:
        async with asyncio.timeout(TIMEOUT_S):
            out, err = await asyncio.gather(process.stdout.read(), _errors(process))
            await process.wait()
    except TimeoutError:
        raise SlurmError(f"{argv[0]} timed out") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        printed = (err or out).decode(errors="replace")
        lines = [re.sub(r"^\w+: error: ", "", line) for line in printed.splitlines()]
        raise SlurmError(f"{argv[0]}: {'; '.join(dict.fromkeys(lines[-3:]))[:500] or 'it failed'}")
    return out.decode(errors="replace")


async def _errors(process: asyncio.subprocess.Process) -> bytes:
    assert process.stderr
    printed = b""
    while more := await process.stderr.read(4096):
        printed = printed[-4096:] + more
        if _RETRYING in printed and process.returncode is None:
            process.kill()
    return printed


def seconds(text: str) -> int | None:
    """Parse `[[days-]hours:]minutes:seconds`. Slurm has many words for no limit."""
    if not re.fullmatch(r"[0-9]{1,18}([-:][0-9]{1,18})*", text):
        return None
    parts = reversed(re.split("[-:]", text))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def number(text: str) -> int | None:
    """None for UNLIMITED, N/A and the like."""
    return int(text) if re.fullmatch("[0-9]{1,20}", text) else None


def names(text: str) -> frozenset[str]:
    """A list with commas, in lower case."""
    return frozenset(filter(None, text.lower().split(",")))


def records(out: str) -> list[dict[str, str]]:
    """The KEY=VALUE pairs of each line of `scontrol --oneliner`."""
    return [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in out.splitlines() if "=" in line]
