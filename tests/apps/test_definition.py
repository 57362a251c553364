import pytest

from lidc_agent.apps.definition import Site, read_app
from lidc_agent.errors import LidcError
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.resources import Resources

FULL = """\
name = "BLAST"
version = "2.12"
command = ["blastn", "-query", "{query}", ["-evalue", "{evalue}"], "-word_size", "{word}"]
outputs = ["./hits.tsv", "parts/*.txt"]
stdout = "out.txt"
image = "ncbi/blast:2.12.0"
cache = true

[params]
query = { type = "file", check = "fasta" }
evalue = { type = "float", min = 0, optional = true }
word = { type = "int", choices = [7, 11], default = 11 }

[resources]
cpu = 2
mem = "1GiB"
disk = "2GiB"
gpu = 1
time = "2h"

[site]
env = { BLASTDB = "/db" }
binds = ["/db"]
partition = "short"
setup = ["module load blast"]
"""
START = 'name = "x"\ncommand = ["true"]\n'


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "x.toml").write_text(text)
        return read_app(tmp_path / "x.toml")

    return read


def test_every_key_is_read(read):
    app = read(FULL)
    assert str(app.offer) == "BLAST@2.12"
    assert (app.offer.resources, app.offer.runtime_s) == (Resources(2, 1024, 2048, 1), 7200)
    assert (app.offer.params["word"].default, app.offer.params["word"].choices) == ("11", ("7", "11"))
    assert (app.outputs, app.stdout) == (("hits.tsv", "parts/*.txt", "out.txt"), "out.txt")
    assert (app.image, app.offer.cache) == ("ncbi/blast:2.12.0", True)
    assert app.site == Site({"BLASTDB": "/db"}, ("/db",), "short", ("module load blast",))
    assert decode(encode(app.offer), Offer) == app.offer


def test_only_name_and_command_are_required(read):
    app = read(START)
    assert (app.offer.resources, app.outputs, app.offer.cache) == (Resources(1, 512), (), False)


def test_the_digest_ignores_the_site_and_the_spelling(read):
    respelt = "# note\n" + FULL.partition("[site]")[0].replace("1GiB", "1024 MiB")
    assert read(respelt).offer.digest == read(FULL).offer.digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"2.12"', '"2.13"'),
        ("-word_size", "-w"),
        ("parts/", "bits/"),
        ("out.txt", "log.txt"),
        ("ncbi/", "other/"),
        ("cache = true", ""),
        ("default = 11", "default = 7"),
        ("cpu = 2", "cpu = 3"),
    ],
)
def test_the_digest_covers_everything_else(read, old, new):
    assert read(FULL.replace(old, new)).offer.digest != read(FULL).offer.digest


@pytest.mark.parametrize(
    ("last_line", "cause"),
    [
        ("ouputs = []", "Did you mean 'outputs'"),
        ("version = 2.10", "in quotes"),
        ('version = "1 beta"', "letters, digits"),
        ('outputs = ["../x"]', "not inside"),
        ('outputs = ["/etc/passwd"]', "not inside"),
        ('outputs = ["{name}.txt"]', "only in the command"),
        ('outputs = ["**.txt"]', "by itself"),
        ('stdout = "a/../../x"', "not inside"),
        ('stdout = "*.txt"', "one file"),
        ('image = "a\\u0000"', "NUL"),
        ("[resources]\nmem = 4", "needs a unit"),
        ('[resources]\nmem = "0GiB"', "more than zero"),
        ('[resources]\ndisk = "lots"', "not a size"),
        ('[resources]\ntime = "soon"', "not a time"),
        ("[resources]\ncpu = 0", ">= 1"),
        ("[resources]\ncpus = 2", "Did you mean 'cpu'"),
        ('[site]\nenv = { "A B" = "1" }', "variable's name"),
        ("[site]\nenv = { A = 1.10 }", "in quotes"),
        ("[site]\nqueue = 1", "unknown key"),
        ('[params]\na = "file"', "expected a table"),
        ('[params]\na = { type = "flaot" }', "Did you mean 'float'"),
        ("[params]\na = { optinal = true }", "Did you mean 'optional'"),
        ('[params]\na = { pattern = "(" }', "not valid RE2"),
        ('[params]\na = { check = "fastb" }', "no check named 'fastb'"),
        ('[params]\na = { check = "fasta" }', "of type file"),
        ('[params]\na = { type = "int", default = 1.5 }', "not a whole number"),
        ('[params]\na = { type = "int", max = 3, default = 4 }', "at most 3"),
        ('[params]\na = { type = "int", min = 3, max = 2 }', "less than min"),
        ('[params]\na = { type = "float", min = nan }', "finite"),
        ('[params]\na = { choices = ["-v"] }', "begins with '-'"),
        ("[params]\na = { min = 1 }", "not for type string"),
        ('[params]\na = { type = "file", default = "/etc/passwd" }', "name a dataset"),
        ('[params]\na = { type = "file", accession = "lake:a/sra/x.fa" }', "where the accession goes"),
        ('[params]\na = { type = "int", accession = "lake:a/{accession}" }', "not for type int"),
        ("[params]\nMem = {}", "reserved"),
        ("[params]\ntmp = {}", "reserved"),
        ("[params]\na-b = {}", "letters, digits"),
        ("[params]\na = {}\nA = {}", "another parameter"),
    ],
)
def test_a_mistake_is_placed_by_file_and_line(read, last_line, cause):
    text = START + last_line
    with pytest.raises(LidcError) as caught:
        read(text)
    assert f"x.toml:{len(text.splitlines())}: " in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ('"wc -l"', "list of arguments"),
        ("[]", "begin with the program"),
        ('[["a"]]', "begin with the program"),
        ('["{text}"]', "cannot be a placeholder"),
        ('["{tmp}/run"]', "cannot be a placeholder"),
        ('["a", "{txet}"]', "Did you mean 'text'"),
        ('["a", "{maybe}"]', "inner list"),
        ('["a", "{maybe?}"]', "inner list"),
        ('["a", "--in={many}"]', "by itself"),
        ('["a", 6]', "expected str"),
    ],
)
def test_a_command_that_could_not_be_rendered_is_refused(read, command, cause):
    params = '[params]\ntext = {}\nmaybe = { optional = true }\nmany = { type = "files" }'
    with pytest.raises(LidcError, match=r"x\.toml:2: command") as caught:
        read(f'name = "x"\ncommand = {command}\n{params}')
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (START + 'service = { name = "s" }\noutputs = ["a"]', "not both"),
        ('name = "x"\nservice = { name = "s" }\noutputs = ["*.txt"]', "the one file"),
        ('name = "x"\nservice = { name = "example.org/x" }\noutputs = ["a"]', "service.name"),
        (START + 'image = "{image}"\nparams.image = {}', "user_code = true"),
        (START + 'image = "hub/{image}"\nuser_code = true\nparams.image = {}', "parameter alone"),
        (START + 'site.binds = ["db"]', "a full path"),
    ],
)
def test_a_wrong_service_image_or_bind_is_named(read, text, words):
    with pytest.raises(LidcError, match=words):
        read(text)


def test_what_a_job_may_reach_is_part_of_the_digest_and_the_sites_image_is_not(read):
    digests = [
        read(START + more).offer.digest
        for more in ("", 'site.image = "a"', "network = true", "user_code = true")
    ]
    assert (digests[0] == digests[1], len(set(digests))) == (True, 3)
