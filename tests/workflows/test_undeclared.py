"""Which files go with a step that does not declare them."""

import pytest
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_lidc import undeclared

FILES = (
    *("data/a.fq", "data/b.fq", "db/x", "db/y", "include/x.h", "results/old", "results/pending"),
    *("ref/g.fa", "ref/g.fa.bwt", "ref/g.dict", "ref/g.fa.notes", "index/e.1.bt2", "index/e.log", "my file"),
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()


def found(words, inputs=(), excluded=()):
    search = undeclared.Search(inputs, ["out/x"], excluded, "results/pending".__eq__)
    search.add_indexes()
    search.add_words(words)
    return search.found


@pytest.mark.parametrize(
    ("command", "inputs", "expected"),
    [
        ("bwa mem ref/g.fa data/a.fq", ["ref/g.fa", "data/a.fq"], {"ref/g.fa.bwt", "ref/g.dict"}),
        ("bowtie2 -x index/e", [], {"index/e.1.bt2"}),
        ("tool --db=db 'my file'", [], {"db", "my file"}),
        ("cc -Iinclude", [], {"include"}),
        ("cat data/*.fq", [], {"data/a.fq", "data/b.fq"}),
        ("multiqc results", [], {"results/old"}),
        ("tool data/a.fq", ["data/a.fq"], set()),
        ("echo reading data; mkdir -p db\ncat 'my file' # db", [], {"my file"}),
        ("tool --title 'my data' . / /usr/bin/env", [], set()),
    ],
)
def test_a_command_gets_what_it_names_and_the_indexes_of_that(command, inputs, expected):
    assert found(undeclared.words_of_command(command), inputs) == expected


def test_a_command_that_names_the_folder_of_an_input_gets_the_rest_of_it_unless_it_writes_there():
    search = undeclared.Search(["db/x", "data/a.fq"], ["data/out"], (), "".__eq__)
    search.add_input_folders(undeclared.words_of_command("tool --db db/ -o data"))
    assert search.found == {"db/y"}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("a >> all.txt; b 2>>./logs/err; c | tee -a 'my file'", {"all.txt", "logs/err", "my file"}),
        ("a >>all.txt; b >>all.txt", {"all.txt"}),
        ("a >all.txt; b >>all.txt", set()),
        ("a >>all.txt; wc ./all.txt", set()),
        ('a >>all.$N; b >>"$F"; c >>/dev/null; d >>../up', set()),
    ],
)
def test_a_file_counts_as_appended_to_only_if_the_command_does_nothing_else_with_it(command, expected):
    assert undeclared.split_appends(command)[1] == expected


def test_a_variable_is_needed_only_if_it_is_set_here_and_not_by_the_command_or_the_cluster(monkeypatch):
    for name in ("MODE", "OWN", "ITEM", "MY_PATH"):
        monkeypatch.setenv(name, "set")
    command = "OWN=1; for ITEM in a; do echo ${MODE:=fast} $OWN $ITEM $MY_PATH $NOT_SET_HERE; done"
    assert undeclared.variables_read(command) == {"MODE"}


def test_a_script_gets_a_folder_only_if_it_uses_the_word_as_one():
    source = "# include/x.h\nhelp = 'the data file'\nrow['results']\nos.listdir('db')\nopen('my file')"
    assert found(undeclared.without_bare_folders(undeclared.words_of_source(source))) == {"db", "my file"}


def test_a_script_gets_only_the_settings_that_it_looks_up():
    config = {"reads": {"a": "data/a.fq", "b": "data/b.fq"}, "genome": "ref/g.fa"}
    assert list(undeclared.strings_in(config, {"reads", "a"})) == ["data/a.fq"]


def test_a_large_folder_is_refused_until_the_rule_says_what_to_do():
    with open("db/x", "wb") as file:
        file.truncate(undeclared.MAX_FOLDER_BYTES + 1)
    with pytest.raises(WorkflowError, match=r"lidc_include='db'.*lidc_exclude='db'"):
        found(["db"])
    assert found(["db"], excluded=["db"]) == set()
