"""Puts a sample's values in place of `{name}`. Any other brace stands for itself, and so does `${name}`."""

import re
from collections.abc import Iterable, Mapping

from lidc_agent.apps.values import quote
from lidc_agent.errors import UsageError

NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME})\}}")
_HEREDOC = re.compile(r"<<(-?)[ \t]*(?:'([^']*)'|\"([^\"]*)\"|(\\?)([\w.-]+))")
# Bash evaluates a variable's text in these, and runs a command that is written in an array's index.
_ARITHMETIC = re.compile(r"\(\(|\[\[|\$\[|\blet\b|\b(declare|typeset|local)\s+-\w*i|\$\{[^}]*[:\[]")


def names_in(texts: Iterable[str]) -> list[str]:
    """In lower case, like the keys of the values."""
    return list(dict.fromkeys(name.lower() for text in texts for name in _PLACEHOLDER.findall(text)))


def fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: values.get(found[1].lower(), found[0]), text)


def fill_script(script: str, values: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Return a bash script, and the variables from which it reads the values.

    No value becomes part of the script, so none can be taken for code. The quotes around a placeholder only decide
    how its variable is written.
    """
    variables: dict[str, str] = {}
    filled: list[str] = []
    copied_to = 0
    contexts = _contexts(script)
    for found in _PLACEHOLDER.finditer(script):
        name, context = found[1].lower(), contexts[found.start()]
        if name not in values or context in ("#", "\\"):
            continue
        if context == "<<'":
            raise UsageError(
                f"{found[0]} is in a here-document whose delimiter is quoted; leave those quotes out"
            )
        if _ARITHMETIC.search(script) and "[" in values[name]:
            raise UsageError(
                f"the value {quote(values[name])} has a '[', and the script may read it as arithmetic"
            )
        variable = f"LIDC_{list(values).index(name)}_{re.sub(r'[.-]', '_', name)}"
        variables[variable] = values[name]
        read = f"${{{variable}}}"
        written = {"'": f"'\"{read}\"'", "$'": f"'\"{read}\"$'", '"': read, "<<": read, "((": read}
        filled += script[copied_to : found.start()], written.get(context, f'"{read}"')
        copied_to = found.end()
    return "".join([*filled, script[copied_to:]]), variables


def _contexts(script: str) -> list[str]:
    """For each character, the innermost quote, bracket, comment or here-document that it is in."""
    contexts: list[str] = []
    stack = [""]
    heredocs: list[re.Match[str]] = []

    def take(length: int, context: str) -> None:
        contexts.extend([context] * length)

    while (at := len(contexts)) < len(script):
        inside, ahead = stack[-1], script[at : at + 3]
        is_code = inside in ("", "(", "`")
        closer = {"(": ")", "((": "))", "$'": "'"}.get(inside, inside)
        if ahead[0] == "\\" and inside != "'":
            take(2, "\\")
        elif inside and ahead.startswith(closer):
            take(len(closer), stack.pop())
        elif inside in ("'", "$'"):
            take(1, inside)
        elif opener := _opener(ahead, inside):
            stack.append(opener if opener == "$'" else opener.removeprefix("$"))
            take(len(opener), inside)
        elif is_code and ahead[0] == "#" and (at == 0 or script[at - 1] in " \t\n;|&("):
            take(len(script[at:].partition("\n")[0]), "#")
        elif is_code and ahead == "<<<":
            take(3, inside)
        elif is_code and (heredoc := _HEREDOC.match(script, at)):
            heredocs.append(heredoc)
            take(heredoc.end() - at, "\\")
        else:
            take(1, inside)
            while ahead[0] == "\n" and is_code and heredocs:
                take(*_heredoc_body(script[len(contexts) :], heredocs.pop(0)))
    return contexts


def _opener(ahead: str, inside: str) -> str | None:
    openers = ("$((", "$(", "`") if inside == '"' else ("$((", "$(", "$'", "((", "(", "`", "'", '"')
    return next((opener for opener in openers if ahead.startswith(opener)), None)


def _heredoc_body(rest: str, heredoc: re.Match[str]) -> tuple[int, str]:
    """Its length with the closing line, and its context."""
    dash, single, double, backslash, bare = heredoc.groups()
    end = re.search(
        rf"^{chr(9) + '*' if dash else ''}{re.escape(single or double or bare or '')}$\n?", rest, re.M
    )
    return end.end() if end else len(rest), "<<" if bare and not backslash else "<<'"
