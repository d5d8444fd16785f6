"""Which files may be read on a model's behalf. Their bytes end up in the output, which may well be published."""

from __future__ import annotations

import re
from pathlib import Path

from maskfuse.errors import BadFileError

_BLOBS = "blobs"


def file_beside(model: Path, location: str, what: str) -> Path:
    """The real file that a model means by `location`. Raises if the name, or a link, leads out of the model's folder.

    `what` is how the error calls the file.
    """
    folder = model.parent.resolve()
    named = folder / location
    real = named.resolve()
    if real.is_relative_to(folder):
        return real
    is_plain_name = not Path(location).anchor and ".." not in Path(location).parts
    if not is_plain_name:
        raise BadFileError(f"{what} lies outside the model's folder, and is not read")
    link_is_in_folder = named.parent.resolve().is_relative_to(folder)
    if not (link_is_in_folder and _share_a_cache(model, real)):
        raise BadFileError(
            f"{what} is a link to {real}, outside the model's folder, and is not read: "
            "if that file belongs to the model, copy it in place of the link"
        )
    return real


def _share_a_cache(model: Path, real: Path) -> bool:
    """Whether the model is itself a link into the download cache that holds this file.

    Two links into just any folder prove nothing: an archive that is unpacked in the home folder can bring both.
    """
    if not model.is_symlink():
        return False
    store = (model.parent / model.readlink()).parent.resolve()
    is_named_by_hash = re.fullmatch(r"[0-9a-f]{32,}", real.name) is not None
    if real.parent == store:
        return store.name == _BLOBS or is_named_by_hash
    # Hugging Face links CACHE/REPOSITORY/blobs/HASH on to CACHE/blobs/HA/HASH, which its repositories share.
    shared_store = store.parent.parent / _BLOBS
    return store.name == _BLOBS and is_named_by_hash and real.parent.parent == shared_store
