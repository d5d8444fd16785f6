"""A Keras model on disk, in any of its three containers: what it says of itself, and a copy to work on."""

from __future__ import annotations

import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from maskfuse.errors import BadFileError
from maskfuse.files.links import file_beside

CONFIG = "config.json"
METADATA = "metadata.json"
WEIGHTS = "model.weights.h5"

# The major and the minor number of a version of Keras.
Release = tuple[int, int]


@dataclass(frozen=True)
class Stored:
    path: Path
    config: Any
    version: str
    is_hdf5: bool

    @property
    def release(self) -> Release:
        return release_of(self.version)


def release_of(version: str) -> Release:
    major, minor = (int(number) for number in re.findall(r"\d+", version)[:2])
    if major == 0:
        return (3, 0)  # Keras 3 was first published as Keras Core 0.1
    return (major, minor)


def records(config: Any) -> Iterator[dict[str, Any]]:
    """Every dictionary, at any depth."""
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    if isinstance(config, list):
        for part in config:
            yield from records(part)


def entries(config: Any) -> Iterator[tuple[str, str]]:
    """Every key with a string value, at any depth."""
    for record in records(config):
        for key, value in record.items():
            if isinstance(value, str):
                yield key, value


def read(path: Path) -> Stored:
    """Goes by the content, not the suffix: until 2.13, Keras wrote HDF5 under the name .keras."""
    import h5py

    is_hdf5 = not path.is_dir() and not _starts_as_zip(path) and h5py.is_hdf5(path)
    if is_hdf5:
        config, version = _config_and_version_of_hdf5(path)
    elif path.is_dir() or zipfile.is_zipfile(path):
        config, version = _config_and_version_of_archive(path)
    else:
        raise BadFileError(f"{path} is not a Keras model: it is neither a .keras archive nor an HDF5 file")
    version = version.decode() if isinstance(version, bytes) else str(version)
    if not re.match(r"\d+\.\d+", version):
        raise BadFileError(
            f"{path} does not say which Keras saved it, and the results depend on that: "
            "load it yourself and call maskfuse.from_keras"
        )
    return Stored(path, config, version, is_hdf5)


def _config_and_version_of_hdf5(path: Path) -> tuple[Any, Any]:
    """The model's config and the Keras version in an HDF5 file. Raises if the file holds only weights."""
    import h5py

    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise BadFileError(f"{path} holds no model, only weights: save it with model.save")
        return json.loads(file.attrs["model_config"]), file.attrs.get("keras_version", "")


def _config_and_version_of_archive(path: Path) -> tuple[Any, Any]:
    """The archive may be zipped, or a folder."""
    documents = {name: json.load(member) for name, member in _members(path) if name in (CONFIG, METADATA)}
    for name in (CONFIG, METADATA):
        if name not in documents:
            container = "a folder" if path.is_dir() else "a zip archive"
            raise BadFileError(f"{path} is {container}, but not a Keras model: it has no {name}")
    return documents[CONFIG], documents[METADATA].get("keras_version", "")


def _starts_as_zip(path: Path) -> bool:
    """h5py can take an archive for HDF5: it looks at every power of two from 512 on, and the weights may lie there."""
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def copy_weights(stored: Stored, scratch: Path) -> Path:
    """Copies the HDF5 file with the weights into the scratch folder. Of an .h5 model, that is the whole file."""
    weights = scratch / "model.h5"
    if stored.is_hdf5:
        return Path(shutil.copyfile(stored.path, weights))
    for name, member in _members(stored.path):
        if name == WEIGHTS:
            with weights.open("wb") as copy:
                shutil.copyfileobj(member, copy)
            return weights
    raise BadFileError(f"{stored.path} has no {WEIGHTS}: save it again with model.save")


def put_together(stored: Stored, weights: Path) -> Path:
    """A file that Keras loads, from `stored.config` and the copy of the weights."""
    import h5py

    if stored.is_hdf5:
        with h5py.File(weights, "r+") as file:
            file.attrs["model_config"] = json.dumps(stored.config)
        return weights
    whole = weights.with_suffix(".keras")
    with zipfile.ZipFile(whole, "w") as archive:
        archive.writestr(CONFIG, json.dumps(stored.config))
        archive.write(weights, WEIGHTS)
        for name, member in _members(stored.path):
            if name not in (CONFIG, WEIGHTS):
                with archive.open(name, "w", force_zip64=True) as copy:
                    shutil.copyfileobj(member, copy)
    return whole


def files_in(folder: Path) -> list[Path]:
    """The model's own files in a folder that was saved with zipped=False."""
    candidates = [folder / CONFIG, folder / METADATA, folder / WEIGHTS, *sorted(folder.glob("assets/**/*"))]
    return [path for path in candidates if path.is_file()]


def _members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The name and the open file of each part of an archive or a folder that Keras would read."""
    if path.is_dir():
        for file in files_in(path):
            name = file.relative_to(path).as_posix()
            with file_beside(path / CONFIG, name, str(file)).open("rb") as member:
                yield name, member
        return
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            is_asset = name.startswith("assets/") and not name.endswith("/")
            if is_asset or name in (CONFIG, METADATA, WEIGHTS):
                with archive.open(name) as zipped:
                    yield name, zipped
