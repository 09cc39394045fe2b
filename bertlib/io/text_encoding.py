"""Which encoding a file has, judged by its first bytes and by --encoding."""

import codecs

from bertlib import console
from bertlib.errors import UserError

BOM = "\ufeff"
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_UNICODE = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet's workbook",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "an Excel or Word document",
    b"PAR1\x15": "a Parquet file",
    b"\xfd7zXZ\x00": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    **{b"BZh%d1AY&SY" % level: "a bzip2 archive" for level in range(1, 10)},
}


def detect(path: object, start: bytes, requested: str | None, is_live: bool) -> str:
    """What the file shows itself to be wins, since one --encoding serves several files."""
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise UserError(f"{path} is {kind}, not text. Unpack it, or save it as text or CSV.")
    try:
        b"a".decode(requested or "utf-8", "ignore")
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"--encoding={requested} is not a known text encoding. "
            "Examples: utf-8, cp1252, latin-1, gbk, shift_jis."
        ) from error
    named = codecs.lookup(requested).name if requested else ""
    marked = [encoding for encoding in _UNICODE if start.startswith(BOM.encode(encoding))]
    if is_live and start.endswith(b"\n") and b"\0" not in start:
        marked = [encoding for encoding in marked if encoding == "utf-8"]  # only a bad first line
    if marked or named in _UNICODE:
        return [*marked, named][0]
    if b"\0" in start and (wide := _unmarked_wide_encoding(start[:65536])):
        return wide
    # A live stream's first line may be too short to tell.
    if named and not is_live and not start.isascii() and _decode_start(start, "utf-8"):
        if named != "utf-8-sig":
            console.warn(f"{path} is valid UTF-8, and is read as that in spite of --encoding.")
        return "utf-8"
    if named in ("utf-16", "utf-32"):
        return f"{named}-le" if b"\0" in start or not start.isascii() else "utf-8"
    return named.removesuffix("-sig") or "utf-8"


def _decode_start(start: bytes, encoding: str) -> str:
    """The text, less a character that was cut in two; empty if the encoding does not fit."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(start)
    except UnicodeError:
        return ""


def _unmarked_wide_encoding(start: bytes) -> str | None:
    """UTF-16 and UTF-32 show in the zero bytes of their line ends and other ASCII characters."""
    texts = {encoding: _decode_start(start, encoding) for encoding in _UNICODE[1:]}
    in_ascii = {e: len(t.encode("ascii", "ignore")) * ("\0" not in t) for e, t in texts.items()}
    text = texts[best := max(texts, key=in_ascii.__getitem__)]
    # In UTF-8 with stray zero bytes, hardly any line end is next to one.
    has_wide_ends = 4 * sum(map(text.count, "\r\n")) > sum(map(start.count, b"\r\n"))
    fits = has_wide_ends or 2 * in_ascii[best] > len(text)
    return best if fits and in_ascii[best] > 1 else None
