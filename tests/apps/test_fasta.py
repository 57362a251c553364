import bz2
import gzip
import os
import random
import subprocess

import pytest

from lidc_agent.apps.fasta import HEAD_BYTES, check_fasta
from tests.requirements import need_program

BASES = "".join(random.Random(1).choices("ACGT", k=300)).encode()
BODY = b"".join(BASES[at : at + 60] + b"\n" for at in range(0, len(BASES), 60))
PLAIN = b">seq one\n" + BODY

GOOD = {
    "crlf": PLAIN.replace(b"\n", b"\r\n"),
    "cr": PLAIN.replace(b"\n", b"\r"),
    "lower case": PLAIN.lower(),
    "blank lines": b"\n" + PLAIN.replace(b"\n", b"\n\n"),
    "no final newline": PLAIN.rstrip(),
    "trailing blanks": PLAIN.replace(b"\n", b" \t\n"),
    "comments": b"; from Ada\n# 2024\n>seq\n; note -> here\n" + BODY,
    "numbered": b">seq\n" + b"".join(b"%5d %s\n" % pair for pair in enumerate(BODY.split())),
    "gaps": PLAIN.replace(b"AC", b"A-C"),
    "rna": PLAIN.replace(b"T", b"U"),
    "latin-1 header": b">seq caf\xe9\n" + BODY,
    "end mark": PLAIN + b"//\n\x1a",
    "an empty record": b">none\n" + PLAIN,
}
BAD = [
    (b"", "empty"),
    (b" \n\n", "empty"),
    (gzip.compress(PLAIN, mtime=0), "gzip"),
    (bz2.compress(PLAIN), "bzip2"),
    (b"@read\nACGT\n+\nIIII\n", "FASTQ"),
    (PLAIN.decode().encode("utf-16"), "UTF-16"),
    (PLAIN.decode().encode("utf-16-le"), "UTF-16"),
    (PLAIN.decode().encode("utf-8-sig"), "byte-order mark"),
    (b"PK\x03\x04word/", "Word"),
    (b"{\\rtf1 >seq}", "rich text"),
    (b"LOCUS       NC_001416\n", "GenBank"),
    (b"<!DOCTYPE html>", "web page"),
    (b"\x7fELF\0\0\1", "binary"),
    (b"My sequences\n" + PLAIN, "line 1 should be a header"),
    (BODY, "line 1 should be a header"),
    (b" " + PLAIN, "line 1 has something before its '>'"),
    (PLAIN.rstrip() + PLAIN, "line 6 has something before its '>'"),
    (b">seq " + BASES, "no sequence"),
    (b">seq\n$%&/()=\n", "line 2 is neither"),
]


@pytest.mark.parametrize("form", GOOD)
def test_fasta_as_people_save_it_passes_and_blastn_reads_it_alike(tmp_path, form):
    query, subject = tmp_path / "query.fa", tmp_path / "subject.fa"
    query.write_bytes(GOOD[form])
    subject.write_bytes(PLAIN)
    check_fasta(query)
    hits = subprocess.check_output(
        [need_program("blastn"), "-query", query, "-subject", subject, "-outfmt", "6 qseqid qstart qend"],
        env=os.environ | {"BLAST_USAGE_REPORT": "false"},
    )
    assert hits == b"seq\t1\t300\n"


def test_protein_passes(tmp_path):
    (tmp_path / "p.fa").write_text(">p\nMKVLAAGIVGLLLAQEEPFFSSWHHILPQ*\n")
    check_fasta(tmp_path / "p.fa")


@pytest.mark.parametrize(("content", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_what_is_not_fasta_is_told_what_it_is(tmp_path, content, cause):
    (tmp_path / "x.fa").write_bytes(content)
    with pytest.raises(ValueError, match=f"is not FASTA: .*{cause}"):
        check_fasta(tmp_path / "x.fa")


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    (tmp_path / "x.fa").write_bytes(b">one line\n" + b"A" * HEAD_BYTES + b"\0>")
    check_fasta(tmp_path / "x.fa")
