"""The trust schema, which keys/schema.lvs links to.

It uses only Light VerSec's plain patterns, and is read here: python-ndn's checker costs 8 MB and a quarter of a second
at each start. The tests hold the two against each other.
"""

import re
from functools import cache, lru_cache
from pathlib import Path

from lidc_agent.net.name import Name, generic

SOURCE = Path(__file__).with_name("schema.lvs")
# Each part is a component, or the name of a variable.
Pattern = tuple[bytes | str, ...]


@lru_cache(maxsize=4096)
def may_sign(name: Name, certificate: Name) -> bool:
    return any(
        _fits(signed + signer, name + certificate) for signed, signer in _rules() if len(signed) == len(name)
    )


def _fits(pattern: Pattern, components: Name) -> bool:
    bound: dict[str, bytes] = {}
    return len(pattern) == len(components) and all(
        part == "_" or component == (part if isinstance(part, bytes) else bound.setdefault(part, component))
        for part, component in zip(pattern, components, strict=True)
    )


@cache
def _rules() -> list[tuple[Pattern, Pattern]]:
    patterns: dict[str, Pattern] = {}
    rules = []
    for label, parts, signers in re.findall(
        r"^(#\w+): (\S+)(?: <= (.+))?$", SOURCE.read_text(), re.MULTILINE
    ):
        patterns[label] = ()
        for part in parts.split("/"):
            patterns[label] += (
                patterns[part] if part[0] == "#" else generic(part[1:-1]) if part[0] == '"' else (part,)
            )
        rules += [(patterns[label], patterns[signer]) for signer in re.findall(r"#\w+", signers)]
    return rules
