import sys
from pathlib import PurePosixPath

import pytest

from lidc_agent.apps.command import render
from lidc_agent.apps.params import check_request
from lidc_agent.protocol.resources import Resources
from tests.backends.jobs import make_app

PARAMS = """
[params]
text = { optional = true, default = "hi" }
other = { optional = true }
flag = { type = "bool", optional = true }
one = { type = "file", optional = true }
many = { type = "files", optional = true }
db = { type = "dir", optional = true }
"""


@pytest.mark.parametrize(
    ("arguments", "values", "expected"),
    [
        (["{cpus}", "-Xmx{memory_mib}m", "{tmp}/x"], {}, ["2", "-Xmx64m", "/t/x"]),
        ([["{one}"]], {"one": ("a b.fa",)}, ["/in/one/a b.fa"]),
        ([["-i", "{many}"]], {"many": ("b", "-a")}, ["-i", "/in/many/b", "/in/many/-a"]),
        ([["{db}/ecoli"]], {"db": ("genomes",)}, ["/in/db/genomes/ecoli"]),
        ([["-o", "{other}"], "{text}"], {}, ["hi"]),
        ([["-o", "{other}"]], {"other": ("",)}, ["-o", ""]),
        ([["{text}:{other}"]], {}, []),
        ([["-v", "{flag?}"]], {"flag": ("Yes",)}, ["-v"]),
        ([["-v", "{flag?}"]], {"flag": ("false",)}, []),
        ([["-v", "{flag?}"]], {}, []),
        ([["-mask", "{flag}"]], {"flag": ("no",)}, ["-mask", "false"]),
        ([["-paired{many?}"]], {"many": ("a", "b")}, ["-paired"]),
        (["{text}", "<{text}>"], {"text": ("{tmp}{{a}}\\1",)}, ["{tmp}{{a}}\\1", "<{tmp}{{a}}\\1>"]),
        (["${{HOME}}", "{print $1}", '{"a": {"b": 1}}'], {}, ["${HOME}", "{print $1}", '{"a": {"b": 1}}']),
    ],
)
def test_values_become_arguments(tmp_path, arguments, values, expected):
    app = make_app(tmp_path, ["{python}", *arguments], PARAMS)
    rendered = render(
        app,
        check_request(app.offer, values),
        inputs=PurePosixPath("/in"),
        tmp=PurePosixPath("/t"),
        resources=Resources(2, 64),
    )
    assert rendered == [sys.executable, *expected]
