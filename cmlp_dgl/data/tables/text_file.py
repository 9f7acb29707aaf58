"""Read a text file that may be compressed, with a limit on the line length."""

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa

from runtime import InputError, limits

CODEC_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
BYTE_ORDER_MARK = "\ufeff"
MAX_LINE_LENGTH = 4 * limits.MAX_TEXT_LENGTH + 2**16  # characters
_ENCODING_BY_BOM = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # it starts with `BOM_UTF16_LE`, so it must be tried first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def get_compression_codec(path: Path) -> str | None:
    """Return Arrow's name for the compression that the suffix of `path` indicates, or None."""
    return CODEC_BY_SUFFIX.get(path.suffix.lower())


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix before any compression suffix: ".csv" for "a.CSV.gz"."""
    return Path(path.stem if get_compression_codec(path) else path).suffix.lower()


@dataclass(frozen=True)
class TextFile:
    """A text file's path and encoding. Each method opens the file again, from the start."""

    path: Path
    encoding: str = "utf-8"

    @classmethod
    def from_path(cls, path: Path, encoding: str | None) -> Self:
        """Return the file with the encoding of its byte order mark, or else `encoding` or UTF-8."""
        with cls(path).open_binary() as stream:
            prefix = stream.read(len(codecs.BOM_UTF32))
        bom_encodings = (name for bom, name in _ENCODING_BY_BOM.items() if prefix.startswith(bom))
        return cls(path, next(bom_encodings, encoding or "utf-8"))

    @property
    def is_utf8(self) -> bool:
        """Whether `encoding` names UTF-8. Raises `InputError` if it is not a text encoding."""
        try:
            "".encode(self.encoding)  # unlike `codecs.lookup`, this also rejects binary codecs
        except LookupError:
            raise InputError(
                f"expected a text encoding, such as utf-8 or cp1252, got {self.encoding!r}",
                value=self.encoding,
            ) from None
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")

    def open_binary(self) -> pa.NativeFile:
        """Open a stream of the decompressed bytes."""
        return pa.input_stream(self.path, compression=get_compression_codec(self.path))

    def open_text(self) -> io.TextIOWrapper:
        """Open a stream of the decoded text, without a UTF-8 BOM or newline translation."""
        encoding = "utf-8-sig" if self.is_utf8 else self.encoding
        return io.TextIOWrapper(self.open_binary(), encoding=encoding, newline="")

    def iter_lines(self) -> Iterator[str]:
        """Yield each line with its terminator. Raises `InputError` at `MAX_LINE_LENGTH`.

        A leading byte order mark is removed, as concatenated files have one on a later line.
        """
        with self.open_text() as stream:
            while line := stream.readline(MAX_LINE_LENGTH):
                if len(line) == MAX_LINE_LENGTH:
                    raise InputError(
                        f"{self.path}: a line is over the limit of {MAX_LINE_LENGTH:,} characters"
                    )
                yield line.removeprefix(BYTE_ORDER_MARK)
