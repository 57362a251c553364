"""Splits an expression into its parts as they were written, to explain it and to find mistakes in it."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from lidc_agent.classad.lexer import Token, tokenize

_DEPTH = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "=?=", "=!=", "is", "isnt")
_BOUNDS = ("(", ")", "&&", "||", "?", ":", ",", "end")


def clauses(text: str) -> list[str]:
    """The parts that `&&` joins, each of which must hold. The text must be a valid expression."""
    return [
        text[part[0].offset : part[-1].offset + len(part[-1].text)] for part in _split([*tokenize(text)][:-1])
    ]


def _split(tokens: list[Token]) -> Iterator[list[Token]]:
    depths = list(accumulate(_DEPTH.get(token.kind, 0) for token in tokens))
    outer = {index: tokens[index].kind for index, depth in enumerate(depths) if depth == 0}
    cuts = [index for index, kind in outer.items() if kind == "&&"]
    if tokens[0].kind == "(" and len(outer) == 1:
        yield from _split(tokens[1:-1])
    elif cuts and not {"||", "?"} & set(outer.values()):
        for before, after in pairwise([-1, *cuts, len(tokens)]):
            yield from _split(tokens[before + 1 : after])
    else:
        yield tokens


def comparisons(text: str) -> Iterator[tuple[str, str, type]]:
    """(scope, name, the literal's type) wherever an attribute by itself is compared with a literal."""
    part: list[Token] = []
    for token in tokenize(text):
        if token.kind not in _BOUNDS:
            part.append(token)
            continue
        for literal, symbol, names in ((part[-1:], part[-2:-1], part[:-2]), (part[:1], part[1:2], part[2:])):
            words = [name.text for name in names]
            shape = [each.kind for each in (*literal, *names)]
            if symbol and symbol[0].kind in _COMPARISONS:
                if shape == ["literal", "name"]:
                    yield "", words[0], type(literal[0].value)
                elif shape == ["literal", "name", ".", "name"] and words[0].upper() in ("MY", "TARGET"):
                    yield words[0].upper(), words[2], type(literal[0].value)
        part = []
