"""The `fasta` check: would blastn read this file as its author meant it?

blastn refuses little. Given FASTQ, or a byte-order mark before the first header, it takes the text
for bases and reports shifted positions with exit status 0. Those are the files to stop here. What it
skips harmlessly (digits, gaps, comments, a stray character) passes.
"""

import codecs
import gzip
import string
import zlib
from pathlib import Path

HEAD_BYTES = 2**20

_GZIP = b"\x1f\x8b"
_SAVE_AGAIN = "save it as plain text, in UTF-8 without a byte-order mark"
_CONVERT = "convert it to FASTA"
_OTHER_FORMATS: tuple[tuple[bytes | tuple[bytes, ...], str], ...] = (
    (_GZIP, "it is compressed with gzip; unpack it with gunzip"),
    (b"BZh", "it is compressed with bzip2; unpack it with bunzip2"),
    (b"\xfd7zXZ", "it is compressed with xz; unpack it with unxz"),
    (b"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it with unzstd"),
    (b"PK\x03\x04", "it is a Word or Excel file, or a zip archive; save the sequences as plain text"),
    (b"\xd0\xcf\x11\xe0", f"it is a Word or Excel file; {_SAVE_AGAIN}"),
    (b"{\\rtf", f"it is rich text (RTF); {_SAVE_AGAIN}"),
    (b"%PDF", "it is a PDF; save the sequences as plain text"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b">\0", b"\0>"), f"it is UTF-16 text; {_SAVE_AGAIN}"),
    (codecs.BOM_UTF8, f"it begins with a byte-order mark, which hides the first header; {_SAVE_AGAIN}"),
    ((b"@HD\t", b"@SQ\t"), f"it is SAM; {_CONVERT}"),
    (b"@", f"it looks like FASTQ; {_CONVERT}"),
    (b"LOCUS ", f"it is a GenBank record; {_CONVERT}"),
    (b"ID   ", f"it is an EMBL or UniProt record; {_CONVERT}"),
    (b"<", "it is a web page or XML; download the sequences again as FASTA"),
)
_COMMENT = (b";", b"#", b"!")
_RESIDUES = string.ascii_letters.encode() + b"*"
_SKIPPED = (string.digits + string.whitespace + "-").encode()


def check_fasta(path: Path) -> None:
    """Raise ValueError with the cause. Only the start of the file is read."""
    with path.open("rb") as file:
        _check_head(file.read(HEAD_BYTES))


def check_fasta_or_gzip(path: Path) -> None:
    """For an app that unpacks gzip and drops byte-order marks itself, as the shipped BLAST does."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if head.startswith(_GZIP):
        try:
            with gzip.open(path) as unpacked:
                head = unpacked.read(HEAD_BYTES)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise ValueError("is damaged or cut short; copy or download it again") from None
    # Files that were joined with `cat` have a mark each.
    _check_head(b"".join(line.removeprefix(codecs.BOM_UTF8) for line in head.splitlines(keepends=True)))


def _check_head(head: bytes) -> None:
    try:
        _check_format(head.lstrip())
        _check_lines(head.splitlines())
    except ValueError as cause:
        raise ValueError(f"is not FASTA: {cause}") from None


def _check_format(head: bytes) -> None:
    if not head:
        raise ValueError("it is empty")
    for signature, cause in _OTHER_FORMATS:
        if head.startswith(signature):
            raise ValueError(cause)
    if b"\0" in head.rstrip(b"\0"):
        raise ValueError("it is a binary file, not text")


def _check_lines(lines: list[bytes]) -> None:
    has_header = has_sequence = record_has_sequence = False
    for number, line in enumerate(lines, 1):
        text = line.strip()
        if not text or text.startswith(_COMMENT):
            continue
        if line.startswith(b">"):
            has_header, record_has_sequence = True, False
            continue
        text = text.partition(b";")[0]
        if b">" in text:
            raise ValueError(
                f"line {number} has something before its '>', so the header would be read as sequence; "
                "begin a line with the '>'"
            )
        if not has_header:
            raise ValueError(f"line {number} should be a header such as '>name', but is {_shown(line)}")
        kept = text.translate(None, _SKIPPED)
        strays = len(kept.translate(None, _RESIDUES))
        residues = len(kept) - strays
        # An end mark such as `//` adds nothing to the sequence before it, so it does no harm.
        is_end_mark = record_has_sequence and not residues
        if strays * 3 > residues and not is_end_mark:
            raise ValueError(f"line {number} is neither a header nor sequence: {_shown(line)}")
        if residues:
            has_sequence = record_has_sequence = True
    if not has_sequence:
        raise ValueError("it has no sequence; put each sequence on the lines below its '>name' header")


def _shown(line: bytes) -> str:
    return repr(line[:40].decode(errors="replace") + ("..." if len(line) > 40 else ""))
