"""The ways in which a Keras file or a SavedModel can name other files, whose bytes would end up in the output.

As with ONNX's external data, only files in the model's own folder are read. See `files/links.py`.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskfuse.errors import BadFileError, MaskfuseError
from maskfuse.files.links import file_beside
from maskfuse.keras.layers import set_for_now
from maskfuse.keras.stored import CONFIG, Stored, entries, records

_IF_TRUSTED = "if you trust the file, load it yourself and call maskfuse.from_keras"
# TensorFlow's ops that read a whole file, and which of their inputs names it.
_FILE_READING_OPS = {"ReadFile": 0, "InitializeTableFromTextFile": 1, "InitializeTableFromTextFileV2": 1}


@contextlib.contextmanager
def vocabularies_beside(keras: Any, stored: Stored) -> Iterator[None]:
    """Meanwhile, a lookup layer whose vocabulary is a path finds that file in the model's folder, or is refused.

    This takes the place of the method that opens the file, so it also covers a lookup inside any other layer.
    """
    lookup = next(base for base in keras.layers.StringLookup.__mro__ if base.__name__ == "IndexLookup")
    keras_own = lookup.set_vocabulary
    refusals: list[MaskfuseError] = []

    def set_vocabulary(layer: Any, vocabulary: Any, *arguments: Any, **keywords: Any) -> Any:
        """Stands in for Keras' method, and lets it read a vocabulary file only from the model's own folder."""
        if isinstance(vocabulary, str):
            try:
                vocabulary = str(_vocabulary_file(stored, vocabulary))
            except MaskfuseError as refusal:
                refusals.append(refusal)
                raise
        return keras_own(layer, vocabulary, *arguments, **keywords)

    try:
        with set_for_now(lookup, "set_vocabulary", set_vocabulary):
            yield
    finally:
        # Keras wraps an error in several of its own, or goes on to try another way of loading.
        if refusals:
            raise refusals[0]


def _vocabulary_file(stored: Stored, location: str) -> Path:
    """The path of a vocabulary that a saved model names. Raises unless it is a file in the model's own folder."""
    what = f"the vocabulary {location!r} of {stored.path}"
    model_file = stored.path / CONFIG if stored.path.is_dir() else stored.path
    try:
        file = file_beside(model_file, location, what)
    except MaskfuseError as error:
        raise BadFileError(f"{error}; {_IF_TRUSTED}") from error
    if not file.is_file():
        raise BadFileError(f"{what} is missing; it must be in the model's folder")
    return file


def require_none_in_config(stored: Stored) -> None:
    """Refuses the layers that load another model from disk, or that read a file when they are called."""
    if any(str(record.get("class_name")).rpartition(">")[2] == "TFSMLayer" for record in records(stored.config)):
        raise BadFileError(f"{stored.path} has a TFSMLayer, which loads a model from another path: {_IF_TRUSTED}")
    for key, value in entries(stored.config):
        # Keras 2 stores a TensorFlow function that is used as a layer by its name, or as a node with its op.
        if key in ("function", "op") and value.rpartition(".")[2] in ("read_file", *_FILE_READING_OPS):
            raise BadFileError(f"{stored.path} has a layer that reads a file, with {value!r}: {_IF_TRUSTED}")


def require_none_in_weights(stored: Stored, weights: Path) -> None:
    """HDF5 can keep data in other files, in three ways. Keras writes none of them, so all are refused."""
    import h5py

    with h5py.File(weights, "r") as file:
        links: list[tuple[bytes, int]] = []
        # This lists the links of all groups, and follows only those that stay in the file.
        file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
        for name, link_type in links:
            if way := _way_out(file, name, link_type):
                raise BadFileError(
                    f"{stored.path} keeps {name.decode(errors='replace')!r} in another file, as HDF5's {way}, "
                    f"which is not read: {_IF_TRUSTED}"
                )


def _way_out(file: Any, name: bytes, link_type: int) -> str | None:
    """How an entry of an HDF5 file leads to another file, if it does."""
    import h5py

    # A soft link names another entry of this file, which is examined under its own name.
    if link_type == h5py.h5l.TYPE_SOFT:
        return None
    if link_type != h5py.h5l.TYPE_HARD:
        return "external link"
    entry = h5py.h5o.open(file.id, name)
    if not isinstance(entry, h5py.h5d.DatasetID):
        return None
    storage = entry.get_create_plist()
    if storage.get_layout() == h5py.h5d.VIRTUAL:
        return "virtual dataset"
    if storage.get_external_count():
        return "external storage"
    return None


def require_none_in_saved_model(folder: Path) -> None:
    """Its graph, variables and assets must lie in its folder, and so must a file that one of its ops names."""
    graph_file = folder / "saved_model.pb"
    if not graph_file.is_file():
        graph_file = folder / "saved_model.pbtxt"

    def require_inside(location: Path) -> None:
        file_beside(graph_file, str(location), f"the file {str(location)!r} of the SavedModel {folder}")

    for file in (graph_file, *folder.glob("variables/*")):
        require_inside(file.relative_to(folder))
    loader = importlib.import_module("tensorflow.python.saved_model.loader_impl")
    for meta_graph in loader.parse_saved_model(str(folder.absolute())).meta_graphs:
        assets = _assets(meta_graph)
        for asset in assets:
            require_inside(Path("assets", asset.filename))
        # In TensorFlow 1, the loader overrides these constants with the paths of the assets.
        overridden = {asset.tensor_info.name.partition(":")[0] for asset in assets}
        graph = meta_graph.graph_def
        named = list(_files_named_by_constants(graph.node, overridden))
        for function in graph.library.function:
            named += _files_named_by_constants(function.node_def, set())
        for name in named:
            # TensorFlow looks for a relative name in the working directory.
            require_inside(Path(name).absolute())


def _assets(meta_graph: Any) -> list[Any]:
    """TensorFlow 2 lists them in a field, and TensorFlow 1 in a collection."""
    assets = list(meta_graph.asset_file_def)
    if "saved_model_assets" in meta_graph.collection_def:
        protos = importlib.import_module("tensorflow.core.protobuf.meta_graph_pb2")
        collection = meta_graph.collection_def["saved_model_assets"]
        assets += [protos.AssetFileDef.FromString(packed.value) for packed in collection.any_list.value]
    return assets


def _files_named_by_constants(nodes: Any, ignored: set[str]) -> Iterator[str]:
    """Yields each file name that a TensorFlow op reads from a Const node, unless that node is in `ignored`."""
    constants = {node.name: node for node in nodes if node.op == "Const" and node.name not in ignored}
    for node in nodes:
        if node.op not in _FILE_READING_OPS:
            continue
        operand = node.input[_FILE_READING_OPS[node.op]].partition(":")[0]
        if operand in constants:
            yield from map(os.fsdecode, constants[operand].attr["value"].tensor.string_val)
