"""Text and JSON reading, and atomic file writes."""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from poseadapter.errors import PoseAdapterError

PARTIAL_SUFFIX = ".partial"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch.save and safetensors set no errno, so their errors are matched by message.
_WRITE_FAILURE_PATTERN = re.compile(
    r"PytorchStreamWriter failed writing|inline_container.*unexpected pos|iostream error|"
    rf"os error ({'|'.join(map(str, _DISK_FULL_ERRNOS))})\b"
)


def read_text(path: Path) -> str:
    """Return the text of the UTF-8, UTF-16 or UTF-32 file at `path`."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except FileNotFoundError:
        raise PoseAdapterError(f"{path} is missing.") from None
    except OSError as error:
        raise PoseAdapterError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise PoseAdapterError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def read_json(path: str | Path) -> Any:
    """Parse the UTF-8, UTF-16 or UTF-32 JSON file at `path`."""
    try:
        return json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise PoseAdapterError(f"{path} is not valid JSON, or is truncated: {error}") from None


def _allocate_temporary_path(path: Path) -> Path:
    if not (directory := path.parent).is_dir():
        directory.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{os.urandom(16).hex()}{PARTIAL_SUFFIX}")


@contextmanager
def create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path in the directory of `path`, and delete any file at that path on exit."""
    temporary_path = _allocate_temporary_path(path)
    try:
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def replace_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block exits without an exception."""
    temporary_path = _allocate_temporary_path(Path(path))
    try:
        yield temporary_path
        temporary_path.replace(path)
    except BaseException:  # an unlink after each success would slow the writing of a dataset's many small files
        temporary_path.unlink(missing_ok=True)
        raise


def encode_content(content: str | bytes) -> bytes:
    """Return `content` as bytes, encoding a string as UTF-8."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomic(path: str | Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_content(content))


def sync_to_disk(path: Path) -> None:
    """Flush the file or directory at `path` with fsync. A file first gets its parent's read and write permissions."""
    if path.is_file():  # safetensors creates files that only their owner can read
        path.chmod(path.parent.stat().st_mode & 0o666)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def translate_disk_full_errors(target: object) -> Iterator[None]:
    """Re-raise a disk-full error with a message that names `target`. Other exceptions propagate unchanged."""
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) not in _DISK_FULL_ERRNOS and not _WRITE_FAILURE_PATTERN.search(str(error)):
            raise
        raise OSError(f"Could not write {target}. If the disk is full, free space and run again. ({error})") from None


def rename_to_backup(path: Path) -> Path:
    """Rename `path` to the first unused name of NAME.bak, NAME-2.bak and so on, and return the new path."""
    return path.replace(write_unique_file(path.parent, path.name[-60:], ".bak", b""))


def write_unique_file(directory: Path, stem: str, suffix: str, content: bytes) -> Path:
    """Write `content` to the first unused name of `stem`, `stem-2` and so on in `directory`, never overwriting."""
    directory.mkdir(parents=True, exist_ok=True)
    path, number = directory / f"{stem}{suffix}", 1
    while True:
        try:
            path.touch(exist_ok=False)
            break
        except FileExistsError:
            number += 1
            path = directory / f"{stem}-{number}{suffix}"
    try:
        write_atomic(path, content)
    except BaseException:
        path.unlink()
        raise
    return path
