"""The folder of `--dump`, which gets a numbered ONNX file for each graph."""

from __future__ import annotations

import re
from pathlib import Path

from maskfuse.errors import WriteError
from maskfuse.files.save import save_model
from maskfuse.graph.model import Model


class Dump:
    """Numbers go on from the highest in the folder, so no file is ever overwritten, be it an input or an older dump."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._next_number = _first_free_number(folder)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise WriteError(f"cannot dump into the folder {folder}: {reason}") from error
        self._folder = folder
        self._latest: tuple[Model, Path] | None = None

    def write(self, name: str, model: Model) -> Path:
        """Returns the file that holds the model. A model that was the last to be written is not written again."""
        if self._latest is not None:
            latest_model, latest_path = self._latest
            if model.skeleton == latest_model.skeleton:
                return latest_path
        words = re.findall("[a-z0-9]+", name.lower())
        path = self._folder / f"{self._next_number:03}-{'-'.join(words)}.onnx"
        save_model(model.whole(), path, external=False)
        self._next_number += 1
        self._latest = (model, path)
        return path


def _first_free_number(folder: Path) -> int:
    """One more than the highest number that starts a file's name in the folder, or 0 if none does."""
    highest = -1
    for path in folder.iterdir():
        numbered = re.match("([0-9]+)-", path.name)
        if numbered:
            highest = max(highest, int(numbered[1]))
    return highest + 1
