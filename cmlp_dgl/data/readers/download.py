"""Download and extract dataset files atomically."""

import hashlib
import http.client
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from cmlp_dgl.support.progress import create_progress_bar
from runtime import InputError, atomic, limits

TIMEOUT_SECONDS = 30.0  # for connecting, and for each read


def download_file(url: str, output_path: Path, sha256: str | None = None) -> None:
    """Download `url` to `output_path`, unless that file exists.

    Args:
        url: The file's URL.
        output_path: Created only after the content has been verified.
        sha256: The expected hexadecimal digest. If None, the file must be a valid zip archive.

    Raises:
        InputError: The download fails, is truncated or too large, or does not verify.
    """
    if output_path.exists():
        return
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
            atomic.replace_file(output_path) as scratch_path,
        ):
            digest = _save_response(response, scratch_path, output_path.name)
            if sha256 is None:
                _check_archive(scratch_path)
            elif digest != sha256:
                raise InputError(f"its SHA-256 checksum is {digest}; expected {sha256}")
    except (
        OSError,
        http.client.HTTPException,
        zipfile.BadZipFile,
        zlib.error,
        InputError,
    ) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()  # it owns the open response
        raise InputError(
            f"could not download {url}: ",
            error if isinstance(error, InputError) else str(error),
            f". Download that file manually and save it as {output_path}",
        ) from error


def _save_response(response: http.client.HTTPResponse, path: Path, description: str) -> str:
    """Write the body of `response` to `path`, and return its hexadecimal SHA-256 digest."""
    expected_bytes = response.length
    hasher = hashlib.sha256()
    with (
        open(path, "wb") as file,
        create_progress_bar(description, expected_bytes, unit="B") as progress_bar,
    ):
        while block := response.read(2**18):
            hasher.update(block)
            progress_bar.update(file.write(block))
            limits.check_limit("bytes", file.tell(), limits.MAX_UNPACKED_BYTES)
        if expected_bytes is not None and file.tell() != expected_bytes:
            raise InputError(f"received {file.tell():,} of {expected_bytes:,} bytes")
    return hasher.hexdigest()


def _check_archive(path: Path) -> None:
    """Raise `InputError` if the zip archive at `path` is too large or has a corrupt member."""
    with zipfile.ZipFile(path) as archive:
        _check_unpacked_size(archive)
        if member_name := archive.testzip():
            raise InputError(f"the archive member {member_name!r} is corrupt")


def download_ogb_directory(url: str, archive_path: Path, output_directory: Path) -> None:
    """Download an OGB archive and extract it, unless `output_directory` already contains raw/.

    A file lock lets one of several concurrent processes do this while the others wait.
    """
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(output_directory.with_name(f".{output_directory.name}.lock")):
        if not (output_directory / "raw").is_dir():
            download_file(url, archive_path)
            extract_ogb_archive(archive_path, output_directory)


def _check_unpacked_size(archive: zipfile.ZipFile) -> None:
    byte_count = sum(member.file_size for member in archive.infolist())
    limits.check_limit("unpacked bytes", byte_count, limits.MAX_UNPACKED_BYTES)


def extract_ogb_archive(archive_path: Path, output_directory: Path) -> None:
    """Extract the archive's top-level directory that contains raw/ as `output_directory`.

    Raises:
        InputError: The archive is corrupt or too large, a member's path leaves the extraction
            directory, or there is not exactly one such top-level directory.
    """
    try:
        with (
            zipfile.ZipFile(archive_path) as archive,
            atomic.create_scratch_directory(output_directory.parent) as scratch_directory,
        ):
            _check_unpacked_size(archive)
            for name in archive.namelist():
                member_path = (scratch_directory / name).resolve()
                if not member_path.is_relative_to(scratch_directory.resolve()):
                    raise InputError(f"{name!r} would be written outside the output directory")
            archive.extractall(scratch_directory)
            raw_directories = list(scratch_directory.glob("*/raw"))
            if len(raw_directories) != 1:
                raise InputError(
                    f"it has {len(raw_directories)} directories in OGB's layout; expected 1"
                )
            raw_directories[0].parent.rename(output_directory)
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"cannot extract {archive_path}: ",
            error if isinstance(error, InputError) else str(error),
            ". Delete it to download it again",
        ) from error
