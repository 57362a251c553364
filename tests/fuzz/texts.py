"""Readers, checks and seeds for what people type and what Slurm prints. Each reader takes a text."""

import asyncio
import math
import re
from datetime import UTC
from pathlib import Path
from unittest.mock import AsyncMock, patch

import click

from lidc_agent import units
from lidc_agent.apps.references import output_of
from lidc_agent.backends.slurm import accounting, commands, configuration, jobs, nodes
from lidc_agent.classad import AbsTime
from lidc_agent.cli import moments
from lidc_agent.client import lake_patterns
from lidc_agent.client.commands import placeholders
from lidc_agent.client.conda import lock, specs
from lidc_agent.client.jobs import filters
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.matching import hours
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.sets import formulas

ENVIRONMENTS = (
    "name: x\nchannels: [conda-forge, ./local, ~/more]\ndependencies:\n  - python=3.10\n  - sel(linux): gcc\n",
    "dependencies:\n- pip:\n  - rich>=13\n  - ~/w/a-1-py3-none-any.whl\n  - -f ./wheels\n  - -r more.txt\n",
    "dependencies: &all [numpy]\nvariables:\n  A: b\n  C: 'd e'\n",
)


def read_environment(text):
    """Whatever file it includes is the same one, so that no real file is read."""
    wanted = specs.Wanted()
    with patch.object(specs, "_text_of", lambda path: "numpy # pinned \\\n==2\n"):
        specs._add_environment_file(wanted, text, Path("/nonexistent/environment.yml"))
    return wanted


def check_environment(wanted, data):
    assert all(isinstance(text, str) for text in (*wanted.specs, *wanted.channels, *wanted.pip))
    assert all(map(Path.is_absolute, map(Path, wanted.local_paths)))
    _check_variables(wanted.variables)


def _check_variables(variables):
    assert all(b"\0" not in f"{name}={value}".encode() for name, value in variables.items())


LOCKS = (
    f"# platform: linux-64\n@EXPLICIT\nhttps://me:secret@example.org/c/linux-64/a-1-0.conda#{'a' * 64}\n"
    f'# pip b @ https://example.org/b-1-py3-none-any.whl#sha256={"b" * 64}\n# variable A="b\\u00e9\\n"\n',
    f"@EXPLICIT\nhttps://example.org/t/token/c/noarch/a%2B-1-0.tar.bz2#{'c' * 32}\n",
)


def read_lock(text):
    # A file's text has been decoded before it gets here, so it has no lone surrogates.
    return lock.parse_lock(text.encode(errors="replace").decode(), "the lock")


def check_lock(found, data):
    """Each name becomes a file in one folder."""
    assert all("/" not in one.file_name and one.file_name not in (".", "..") for one in found.files)
    assert len(found.digest) == 64
    _check_variables(found.variables)


PATTERNS = ("job:abcdef-abcdefgh/*/{sample}.bam", "lake:a/refs/**/*.{fa,fai}", "lake:a/r[e]fs/?/x.fa")
_NAMES = lake_patterns.LakeNames(
    dict.fromkeys(("job:abcdef-abcdefgh/s[1]/s[1].bam", "lake:a/refs/h/x.fa", "lake:a/refs/.h/x.fa"), False),
    {"job:abcdef-abcdefgh"},
)


def read_pattern(text):
    output_of(text)
    return _NAMES.matches(text, None)


def check_matches(found, data):
    assert found and set(found) <= _NAMES.kinds.keys()
    assert b"." in data or not any("/." in name for name in found), "a wildcard entered a hidden folder"


SCRIPTS = (
    "sort {v} | awk '{print {k}}' > \"{v}.out\" # {v}",
    "cat <<-END\n\t{v}\n\tEND\necho $(( {k} << 1 )) `cat {v}` $'\\'{v}' ${v} \\{v}",
    "cat <<'END'\n{other}\nEND\ncat <<<{v} <<END\n{k}",
    "cat <<'END'\nEND\n{v}",
)
_VALUES = {"v": "\U0001f9ec $(id) '\"", "k": "3"}


def read_script(text):
    return text, *placeholders.fill_script(text, _VALUES)


def check_script(found, data):
    script, filled, variables = found
    assert filled.count(_VALUES["v"]) == script.count(_VALUES["v"]), "a value became part of the script"
    assert set(variables.values()) <= set(_VALUES.values())
    assert all(f"${{{name}}}" in filled and re.fullmatch(r"\w+", name) for name in variables)
    assert variables or filled == script


_QUANTITIES = {
    "b": units.parse_mbps,
    "s": units.parse_size,
    "t": units.parse_duration,
    "r": lambda text: units.parse_ms(text, "an RTT"),
}
QUANTITIES = ("b1.5 Gbit/s", "b100MiB/s", "b.5kbps", "s1.5g", "s512 MB", "t1d12h", "t1-12:00:00", "r500us")


def read_quantity(text):
    """The first letter says which kind."""
    return _QUANTITIES.get(text[:1], units.parse_mbps)(text[1:])


def check_quantity(number, data):
    assert 0 <= number < math.inf and (number or data.startswith(b"s"))


DATES = ("<2026-01-31 08:00+01:00", "<30d", ">18:00", ">now + 2h", "=Sat 14:30", "=2030-06-30T14:30")


def read_date(text):
    """The first sign says which option: `--since`, `--until` or `--at`."""
    if text.startswith("="):
        return hours.read_time(text[1:], AbsTime(0, 0), UTC).seconds
    try:
        return (moments.past if text.startswith("<") else moments.future)(None, None, text[1:])
    except click.BadParameter as error:
        raise UsageError(ascii(error.message)) from None


def check_date(seconds, data):
    assert math.isfinite(seconds) and units.format_moment(seconds).endswith(" UTC")


FILTERS = ("running,Failed|blast|run-*|lab=a", "pending|work|é|project|k.2=x y")


def read_filter(text):
    """States, app, name and labels, with bars between. With no batch to look up, it never waits."""
    states, app, name, *labels = [*text.split("|"), None, None][: max(3, text.count("|") + 1)]
    try:
        filters.build_filter(None, [states], app, name, labels).send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("it waited")


def check_filter(wanted, data):
    """What the client lets through, its agent can read."""
    assert decode(encode(wanted), type(wanted)) == wanted


SLURM = (
    f"j{jobs.JOB_PREFIX}x-1|17|RUNNING|main|1-02:03:04|UNLIMITED|1893499200|None\n",
    f"j{jobs.JOB_PREFIX}x-1|17|CANCELLED by 1|main|0:04|10:00|Unknown|a|b\n",
    "nn1|main*|mixed|2/6/0/8|16000|4000|9000|gpu:a100:2(S:0-1)|gpu:a100:1(IDX:0)|\n",
    "nn2|main|idle|0/4/0/4|1|0|N/A|(null)|gpu:0|\n",
    "pPartitionName=main Default=YES State=UP MaxTime=2-00:00:00 MaxNodes=4 MaxMemPerCPU=2000 DenyQos=a,b\n",
)


def read_slurm(text):
    """The first letter says whose output it is: squeue's, scontrol's or sinfo's."""
    read = {"j": jobs._read, "p": configuration.parse_partitions}.get(text[:1])
    return read(text[1:]) if read else nodes.parse(text[1:], {})


def check_slurm(found, data):
    for one in found.values():
        if isinstance(one, jobs.Listed):
            assert one.used_s >= 0 and (one.limit_s or 0) >= 0
        elif isinstance(one, configuration.PartitionSettings):
            assert one.min_nodes >= 1 and (one.max_time_s or 0) >= 0
        else:
            assert one.partitions and one.size.gpu >= 0


# What sacctmgr prints of the associations, the QOS, the default account and the accounts, with a ~ between them.
ACCOUNTS = (
    "physics||low,normal|normal|1-00:00:00|cpu=8,mem=1.50G,gres/gpu=1||node=2\n~"
    "low|DenyOnLimit|10:00|mem=500M||||cpu=4|cpu=2\nnormal||||||||\n~physics\n~root|\nphysics|root\n",
)


def read_accounts(text):
    with patch.object(commands, "run", AsyncMock(side_effect=[*text.split("~"), "", "", ""])):
        return asyncio.run(accounting.read("main"))


def check_accounts(found, data):
    for account, parent in found.parents.items():
        assert not account or found.lineage(account) == {account} | found.lineage(parent)
    text = data.decode(errors="surrogateescape").lower()
    for one in (*found.associations.values(), *found.qoses.values()):
        for (_, tres), limit in one.limits.items():
            if tres not in ("", "mem"):
                assert limit in map(int, re.findall(rf"(?={re.escape(tres)}=(\d+))", text))


FORMULAS = ("sum(Cpus) >= 200 && max(Price) < 5", "2 * count(Gpus > 0) - min(RttMs) / 4", "-Price")


def read_formulas(text):
    """As the conditions of a set, or else as its rank."""
    try:
        return [condition.formula for condition in formulas.read_conditions(text)]
    except LidcError:
        return [formulas.read_rank(text)]


def check_formulas(found, data):
    for formula in found:
        assert all(map(math.isfinite, (formula.constant, *formula.factors.values())))
        assert {aggregate.kind for aggregate in formula.factors} <= {"sum", "min", "max", "count"}
