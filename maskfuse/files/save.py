"""Writes files whole or not at all."""

from __future__ import annotations

import contextlib
import filecmp
import gc
import hashlib
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto

from maskfuse.errors import MaskfuseError, UsageError, WriteError
from maskfuse.files.load import PROTOBUF_LIMIT
from maskfuse.graph.model import has_plain_bytes, plain_bytes, stub, without_initializers
from maskfuse.graph.protos import numpy_type

# Shape inference needs small constants in the model itself.
_MIN_EXTERNAL_ELEMENTS = 256
# Runtimes map data straight from the file if it starts on a page.
_PAGE = 4096
# Above this many bytes of weights, freeing the source first is worth a run of the garbage collector.
_LARGE_BYTES = 10**8


def require_file_name(name: str) -> None:
    """A Path drops the slash that ends the name of a folder, and would then name a file."""
    if name.endswith(("/", os.sep)):
        raise UsageError(f"the output {name} is a folder; name a file")


def require_writable(path: Path, protected: Iterable[Path]) -> None:
    """Finds what would stop the write before the work is done. `protected` are the inputs."""
    try:
        if path.exists():
            if not path.is_file():
                raise UsageError(f"the output {path} is a folder or a device; name a file")
            if any(other.exists() and path.samefile(other) for other in protected):
                raise UsageError(f"the output {path} is an input, which is never overwritten; name another file")
        # Only making a file shows whether the folder takes one.
        with _draft(path.resolve()):
            pass
    except (OSError, ValueError, RuntimeError) as error:
        raise _cannot_write(path, error) from error


def write_bytes(path: Path, data: bytes) -> None:
    """Writes a draft and then renames it to `path`, keeping the permissions of a file that it replaces."""
    try:
        target = path.resolve()
        with _draft(target) as (file, draft):
            file.write(data)
            _finish(file)
            with contextlib.suppress(OSError):
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise _cannot_write(path, error) from error


def save_model(model: ModelProto, path: Path, external: bool) -> None:
    """With `external`, or over 2 GB, the weights go into a second file beside the model."""
    weights = [tensor for tensor in model.graph.initializer if tensor.data_type]
    size = sum(math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize for tensor in weights)
    if size > _LARGE_BYTES:
        gc.collect()  # the view of the source model is cyclic, and would keep its weights in memory meanwhile
    if not external and size < 0.95 * PROTOBUF_LIMIT:
        write_bytes(path, model.SerializeToString())
        return
    try:
        _save_with_data(model, path)
    except OSError as error:
        raise _cannot_write(path, error) from error


def _save_with_data(model: ModelProto, path: Path) -> None:
    """The model is renamed into place last, and its data never replaces a file that another model may need.

    A runtime looks for the data beside the path that it is given. If the path is a link into another folder, either
    may be given, so both folders get a copy: onnx refuses data that is a link itself.
    """
    target = path.resolve()
    folders = list(dict.fromkeys([target.parent, path.parent.resolve()]))
    with _draft(target) as (file, draft):
        skeleton, digest = _write_data(model, file)
        _finish(file)
        if not draft.stat().st_size:
            folders = []  # every tensor was small, so there is no data file to put anywhere
        names = [f"{target.name}.data", f"{target.name}.{digest[:12]}.data"]
        name = _first_usable(names, folders, draft)
        if name is None:
            raise WriteError(f"cannot write {path}: other files have the names {names} for its data")
        for tensor in skeleton.graph.initializer:
            if tensor.external_data:
                tensor.external_data[0].value = name
        new_files = [folder / name for folder in folders if not (folder / name).exists()]
        try:
            _put_in_place(draft, new_files)
            write_bytes(path, skeleton.SerializeToString())
        except BaseException:
            for new_file in new_files:
                new_file.unlink(missing_ok=True)
            raise


def _write_data(model: ModelProto, file: BinaryIO) -> tuple[ModelProto, str]:
    """Writes the large initializers. Returns the model with stubs that name no file yet, and a hash of the data."""
    skeleton = without_initializers(model)
    digest = hashlib.sha256()
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) < _MIN_EXTERNAL_ELEMENTS or not has_plain_bytes(tensor):
            skeleton.graph.initializer.append(tensor)
            continue
        bytes_to_next_page = -file.tell() % _PAGE
        file.write(bytes(bytes_to_next_page))
        data = plain_bytes(tensor)
        skeleton.graph.initializer.append(stub(tensor, location="", offset=file.tell(), length=len(data)))
        file.write(data)
        digest.update(data)
    return skeleton, digest.hexdigest()


def _first_usable(names: list[str], folders: list[Path], draft: Path) -> str | None:
    for name in names:
        if all(_is_free_or_equal(folder / name, draft) for folder in folders):
            return name
    return None


def _put_in_place(draft: Path, destinations: list[Path]) -> None:
    """The first destination may be in the draft's folder. It comes last, since renaming takes the draft away."""
    for destination in reversed(destinations):
        if destination.parent == draft.parent:
            draft.replace(destination)
        else:
            shutil.copyfile(draft, destination)


def _is_free_or_equal(path: Path, draft: Path) -> bool:
    """Whether nothing has this name, not even a broken link, or else a file with the very bytes of the draft."""
    if not os.path.lexists(path):
        return True
    return path.exists() and filecmp.cmp(path, draft, shallow=False)


@contextlib.contextmanager
def _draft(target: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """A new file beside the target, which is removed again unless it was renamed."""
    draft = target.with_name(f".maskfuse-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as file:
            yield file, draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _finish(file: BinaryIO) -> None:
    """Closes the file once its bytes are on the disk, so that no rename can overtake them."""
    file.flush()
    os.fsync(file.fileno())
    file.close()


def _cannot_write(path: Path, error: Exception) -> MaskfuseError:
    if isinstance(error, FileNotFoundError):
        return WriteError(f"cannot write {path}: the folder {path.parent} does not exist")
    return WriteError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}")
