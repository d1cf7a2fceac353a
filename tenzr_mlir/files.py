"""Reading and writing whole files, with failures turned into refusals."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenzr_mlir.errors import TenzrError

PathLike = str | os.PathLike[str]
MAX_MODEL_BYTES = 2**36
_STREAM_LIMIT = 2**31
# These may lead to a log file, which must be added to and not replaced.
_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/null", "/dev/fd/")


def read_file(path: PathLike, limit: int) -> bytes:
    """The file's bytes, if there are at most `limit`."""
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size == 0:  # a pipe or a device has no size, and may have no end
                limit = min(limit, _STREAM_LIMIT)
            if size <= limit and len(data := file.read((size or limit) + 1)) <= limit:
                return data
    except (OSError, ValueError) as error:
        raise TenzrError(f"cannot be read: {getattr(error, 'strerror', error)}.") from error
    raise TenzrError(f"is larger than the limit of {limit:,} bytes.")


def write_file(path: PathLike, data: bytes) -> None:
    if not os.fspath(path).startswith(_STREAMS):
        with replacing(path) as draft:
            draft.write_bytes(data)
        return
    try:
        with Path(path).open("ab") as stream:
            stream.write(data)
    except OSError as error:
        raise _unwritable(path, error) from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A draft that takes the file's place if all goes well. Otherwise the old file stays whole."""
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise TenzrError(f"{path}: cannot be written: it is not a regular file.")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tenzr-") as folder:
            yield (draft := Path(folder, target.name))
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: PathLike, error: OSError) -> TenzrError:
    return TenzrError(f"{path}: cannot be written: {error.strerror}.")
