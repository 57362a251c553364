import random
import re

from ndn.app_support.light_versec import Checker, compile_lvs

from lidc_agent.net.name import generic
from lidc_agent.trust import schema


def test_the_schema_is_read_as_python_ndn_reads_it():
    text, chance, verdicts = schema.SOURCE.read_text(), random.Random(1), []
    checker, words = Checker(compile_lvs(text), {}), generic("x", "y", *re.findall(r'"(\w+)"', text))
    rules = schema._rules()
    assert len(rules) == sum(
        line.partition("<=")[2].count("#") for line in text.splitlines() if line[:1] == "#"
    )

    def near(pattern):
        name = [part if isinstance(part, bytes) else chance.choices(words[:2], (9, 1))[0] for part in pattern]
        if chance.random() < 0.3:
            at = chance.randrange(len(name) + 1)
            name[at : at + chance.randint(0, 1)] = chance.sample(words, chance.randint(0, 1))
        return tuple(name)

    for _ in range(10_000):
        signed, signer = chance.choice(rules)
        name, key = near(signed), near(chance.choice((signer, chance.choice(rules)[1])))
        verdicts.append(schema.may_sign(name, key))
        assert verdicts[-1] == bool(checker.check(list(name), list(key))), (name, key)
    assert 1000 < sum(verdicts) < 9000
