"""Runs a model that `--stream` has written on a live signal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from maskfuse._text import summary
from maskfuse.errors import MaskfuseError, UsageError
from maskfuse.files.load import Source, load
from maskfuse.graph.model import STATE_SUFFIX, Model
from maskfuse.graph.protos import Array, declared_shape, numpy_type
from maskfuse.parity.feeding import Chunking, Feeder


class _InputForm(NamedTuple):
    """What an array must be like to pass for an input without being validated again."""

    name: str
    shape: tuple[int, ...]
    given_type: np.dtype[Any]
    model_type: np.dtype[Any]


class Stream:
    """Keeps a streamed model's states between calls. It runs in ONNX Runtime, on the CPU, in the caller's process.

    The outputs of all calls of `push`, joined along time, are the first steps of one whole run.
    """

    def __init__(self, model: Source, *, threads: int = 1) -> None:
        """`model` is a model or the path of one. With 0 `threads`, ONNX Runtime chooses their number."""
        proto = load(model).model
        self._model = Model.of(proto)
        self._chunking = Chunking.read_from(self._model)
        self._session = _session_for(proto.SerializeToString(), threads)
        self._feeder = Feeder(self._model, self._chunking, self._run)
        self._types = {value.name: numpy_type(value.type.tensor_type.elem_type) for value in proto.graph.input}
        self._shapes = {value.name: declared_shape(value) for value in proto.graph.input}
        self._required = set(self._model.inputs) - set(self._chunking.states)
        next_states = {name + STATE_SUFFIX for name in self._chunking.states} - self._chunking.delays.keys()
        self._all_outputs = self._model.outputs
        # The outputs that `push` returns, with their positions among all.
        self._outputs = [(name, position) for position, name in enumerate(self._all_outputs) if name not in next_states]
        self._no_steps: dict[str, Array] | None = None
        # The inputs of the last push, if more like them can go straight to the model. Most signals come that way.
        self._steady_inputs: list[_InputForm] = []

    @property
    def hop(self) -> int:
        """The number of steps that the model takes a multiple of."""
        return self._chunking.hop

    @property
    def delays(self) -> dict[str, int]:
        """For each output, by how many of its own steps it is late."""
        return dict(self._chunking.delays)

    def push(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Takes any number of steps, and returns the steps of each output that are ready, which may be none.

        An output without steps has its value after the latest chunk, and is left out if no chunk was completed.
        """
        if feeds := self._as_steady_feeds(inputs):
            results = self._feeder.push_chunk(feeds)
            return {name: results[position] for name, position in self._outputs}
        feeds = self._validated(inputs)
        outputs = self._feeder.push(feeds)
        self._steady_inputs = self._forms_of(inputs) if self._feeder.takes_as_one_chunk(feeds) else []
        if outputs:
            return {name: outputs[name] for name, _ in self._outputs}
        if self._no_steps is None:
            self._no_steps = self._outputs_of_no_steps(feeds)
        return dict(self._no_steps)

    def reset(self) -> None:
        """Forgets the signal so far. The next push starts a new one, which may have another batch."""
        self._feeder.reset()
        self._no_steps = None
        self._steady_inputs = []

    def _as_steady_feeds(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array] | None:
        """The inputs in the model's types, if they are arrays just like those of the last, steady push."""
        if not isinstance(inputs, dict) or len(inputs) != len(self._steady_inputs):
            return None
        feeds = {}
        for name, shape, given_type, model_type in self._steady_inputs:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != given_type:
                return None
            feeds[name] = array.astype(model_type, copy=False)
        return feeds

    def _forms_of(self, inputs: Mapping[str, ArrayLike]) -> list[_InputForm]:
        """The forms of validated inputs. Empty unless all are arrays."""
        forms = []
        for name, array in inputs.items():
            if not isinstance(array, np.ndarray):
                return []
            forms.append(_InputForm(name, array.shape, array.dtype, self._types[name]))
        return forms

    def _run(self, feeds: dict[str, Array]) -> Any:
        try:
            return self._session.run(self._all_outputs, feeds)
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise UsageError(f"the model does not take these inputs: {summary(error)}") from error

    def _validated(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The inputs as arrays of the model's types. Raises unless they can follow the steps so far."""
        if not isinstance(inputs, Mapping) or not self._required <= inputs.keys() <= self._types.keys():
            raise UsageError(f"push takes a dictionary with the inputs {sorted(self._required)}")
        feeds = {name: self._as_input(name, value) for name, value in inputs.items()}
        if len(set(self._chunking.step_counts(feeds))) > 1:
            raise UsageError(f"the inputs {list(self._chunking.time_axes)} must have the same number of steps")
        for name, waiting in self._feeder.waiting.items():
            if self._beside_time(name, waiting.shape) != self._beside_time(name, feeds[name].shape):
                raise UsageError(f"input {name!r} has other sizes than in the last push; call reset() first")
        return feeds

    def _as_input(self, name: str, value: ArrayLike) -> Array:
        """A value as an array of an input's type. Raises unless its shape fits the input on every axis but time."""
        try:
            array = np.asarray(value).astype(self._types[name], casting="same_kind", copy=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"input {name!r} must be an array of {self._types[name]}") from error
        declared = self._shapes[name]
        if declared is None:
            return array
        pairs = zip(self._beside_time(name, declared), self._beside_time(name, array.shape), strict=False)
        if len(declared) != array.ndim or any(size not in (None, given) for size, given in pairs):
            raise UsageError(f"input {name!r} has the shape {list(array.shape)}, which the model does not take")
        return array

    def _beside_time(self, name: str, sizes: Sequence[int | None]) -> list[int | None]:
        """The sizes of an input's axes other than time."""
        return [size for axis, size in enumerate(sizes) if axis != self._chunking.time_axes.get(name)]

    def _outputs_of_no_steps(self, feeds: dict[str, Array]) -> dict[str, Array]:
        """Arrays of no steps that can be joined to each output. A run on one chunk of zeros shows their other sizes."""
        chunking = self._chunking
        chunk = dict(feeds)
        for name, axis in chunking.time_axes.items():
            shape = list(feeds[name].shape)
            shape[axis] = chunking.fixed_size(self._model) or chunking.hop
            chunk[name] = np.zeros(shape, feeds[name].dtype)
        results = self._run(chunking.with_zero_states(self._model, chunk))
        outputs = dict(zip(self._model.outputs, results, strict=True))
        return {name: np.split(outputs[name], [0], axis)[0] for name, axis in chunking.output_axes.items()}


def _session_for(model: bytes, threads: int) -> Any:
    """Loads a serialised model into ONNX Runtime on the CPU. With 0 threads, ONNX Runtime chooses their number."""
    import onnxruntime

    if not isinstance(threads, int) or threads < 0:
        raise UsageError(f"threads must be a whole number of 0 or more, not {threads!r}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Errors are raised, and need not be printed as well.
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise MaskfuseError(f"ONNX Runtime cannot load the model: {summary(error)}") from error
