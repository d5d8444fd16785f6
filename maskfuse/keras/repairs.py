"""What a Keras once wrote and a later one no longer reads. The repairs are made to a copy, never to the user's file."""

from __future__ import annotations

import importlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from maskfuse.keras.stored import Stored, records

Record = dict[str, Any]
# The path of a group in an HDF5 file, as its parts.
GroupPath = tuple[str, ...]

_OP_MODULES = [f"keras.src.ops.{name}" for name in ("numpy", "nn", "math", "core", "linalg", "image")]
_OLD_LAYER_LIST = "_layer_checkpoint_dependencies"


def _say_reset_before(record: Record) -> None:
    """A GRU from before `reset_after` existed behaved as with False, but the default is now True."""
    if record["class_name"] in ("GRU", "GRUCell"):
        record["config"].setdefault("reset_after", False)


def _name_own_activations(record: Record) -> None:
    """Keras 2.13 to 2.15 write a user's function as an object, which their HDF5 loader cannot read."""
    for key in ("activation", "recurrent_activation"):
        value = record["config"].get(key)
        if isinstance(value, dict) and (value.get("module"), value.get("class_name")) == ("builtins", "function"):
            record["config"][key] = value["config"]


def _rename_initializer(record: Record) -> None:
    """Later releases of Keras 3 dropped the suffix from the names of these classes."""
    if record["class_name"] in ("OrthogonalInitializer", "IdentityInitializer", "STFTInitializer"):
        record["class_name"] = record["class_name"].removesuffix("Initializer")


def _locate_operation(record: Record) -> None:
    """Names the module of an operation, which the HDF5 loader would otherwise look for among the layers.

    There it would not find NotEqual, and would find another Add.
    """
    is_layer = "trainable" in record["config"]
    if "inbound_nodes" in record and not is_layer:
        for module in _OP_MODULES:
            if hasattr(importlib.import_module(module), record["class_name"]):
                record.setdefault("module", module)


def _keep_arguments(record: Record) -> None:
    """Names the module of a layer, as a .keras file does, where the HDF5 loader would spoil its arguments.

    Without a module, it drops an `axis` that is not one number, and takes an Attention's "dot" for a function.
    """
    layers = importlib.import_module("keras").layers
    config = record["config"]
    axis = config.get("axis", 0)
    is_one_axis = isinstance(axis, int) or (isinstance(axis, list) and len(axis) == 1)
    if (not is_one_axis or "score_mode" in config) and hasattr(layers, record["class_name"]):
        record.setdefault("module", "keras.layers")


def _unwrap_output(record: Record) -> None:
    """A single output was written as a list of one, which a nested model now hands on as a list."""
    outputs = record["config"].get("output_layers")
    if isinstance(outputs, list) and len(outputs) == 1:
        record["config"]["output_layers"] = outputs[0]


# Which files, and what is done to each object in their configuration.
_REPAIRS: tuple[tuple[Callable[[Stored], bool], Callable[[Record], None]], ...] = (
    (lambda stored: stored.release < (3, 0), _say_reset_before),
    (lambda stored: stored.release < (3, 0), _name_own_activations),
    (lambda stored: stored.release >= (3, 0), _rename_initializer),
    (lambda stored: stored.release >= (3, 0) and stored.is_hdf5, _locate_operation),
    (lambda stored: stored.release >= (3, 0) and stored.is_hdf5, _keep_arguments),
    (lambda stored: (3, 0) <= stored.release < (3, 12), _unwrap_output),
)


def repair_config(stored: Stored, custom_names: Collection[str]) -> None:
    """Changes `stored.config` in place. The user's own classes, in `custom_names`, are left as they are."""
    repairs = [repair for applies, repair in _REPAIRS if applies(stored)]
    for record in records(stored.config):
        is_object = isinstance(record.get("class_name"), str) and isinstance(record.get("config"), dict)
        if is_object and record["class_name"] not in custom_names:
            for repair in repairs:
                repair(record)


def repair_weights(stored: Stored, weights: Path) -> None:
    """Move each layer's variables in a .keras archive to where today's Keras looks for them."""
    import h5py

    if stored.is_hdf5:
        return
    with h5py.File(weights, "r+") as file:
        paths: list[str] = []
        file.visit(paths.append)
        # On Windows, Keras joined the parts of a path with backslashes.
        groups = {path: tuple(re.split(r"[\\/]", path)[:-1]) for path in paths if path.endswith("/vars")}
        new_names = _names_in_old_lists(groups.values())
        separator = os.sep if stored.release < (3, 0) else "/"
        for path, parts in groups.items():
            renamed = [new_names.get(parts[: depth + 1], part) for depth, part in enumerate(parts)]
            file.move(path, f"{separator.join(renamed)}/vars")


def _names_in_old_lists(paths: Collection[GroupPath]) -> dict[GroupPath, str]:
    """Today's name for each list of layers from before 2.15, and for each layer in it.

    The list had another name, and counted a layer with weights twice: dense, dense_2, dense_4.
    """
    # For each list and each kind of layer in it, the old names by their numbers.
    old_names: dict[tuple[GroupPath, str], dict[int, str]] = defaultdict(dict)
    for parts in paths:
        for depth in range(1, len(parts)):
            if parts[depth - 1] == _OLD_LAYER_LIST:
                kind, number = _kind_and_number(parts[depth])
                old_names[parts[:depth], kind][number] = parts[depth]
    new_names = {layer_list: "layers" for layer_list, _ in old_names}
    for (layer_list, kind), by_number in old_names.items():
        for position, number in enumerate(sorted(by_number)):
            old_path = (*layer_list, by_number[number])
            new_names[old_path] = f"{kind}_{position}" if position else kind
    return new_names


def _kind_and_number(name: str) -> tuple[str, int]:
    """The name dense_2 gives dense and 2. The first layer of a kind has no number, and counts as 0."""
    if not re.search(r"_\d+$", name):
        return name, 0
    kind, _, number = name.rpartition("_")
    return kind, int(number)
