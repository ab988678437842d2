"""Reads logs and caches as people save them."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from rewriter.errors import InputError

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_COLOUR_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\(B)")
_LINE_END = re.compile(r"\r*\n|\r")


def read_lines(path: Path, what: str) -> list[str]:
    """The lines of a file, possibly gzipped, without colour codes. The last is empty if a newline ends the file."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read the {what} {path}: {getattr(error, 'strerror', None) or error}.") from error
    text = _decode(data).replace("\ufeff", "").replace("\0", "").replace("\x1a", "")
    return _LINE_END.split(_COLOUR_CODE.sub("", text))


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    head = data[:512]
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return data.decode(encoding, "replace")
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data)  # lets a character cut off at the end pass
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
