"""What maskfuse tells its caller. Field names are the JSON keys, so both are public and only ever grow."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from maskfuse._version import __version__

if TYPE_CHECKING:
    import onnx

FORMAT_VERSION = 1


def envelope(kind: str) -> dict[str, Any]:
    """The keys that open every JSON document."""
    return {"format_version": FORMAT_VERSION, "kind": kind, "maskfuse_version": __version__}


def _for_json(value: Any) -> Any:
    """The value as dicts, lists and numbers. A field that `repr` hides is left out."""
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if each.repr]
        return {name: _for_json(getattr(value, name)) for name in names}
    if isinstance(value, tuple):
        return [_for_json(item) for item in value]
    # JSON has no NaN or infinity.
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


class _Printable:
    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Makes a notebook show what `print` does."""
        return {"text/plain": str(self)}


class _Document(_Printable):
    """A report that can be written as JSON, and that prints as its command does."""

    _kind: ClassVar[str]
    # The properties that the JSON has beside the fields.
    _derived: ClassVar[tuple[str, ...]] = ()

    def to_dict(self) -> dict[str, Any]:
        derived = {name: getattr(self, name) for name in self._derived}
        return {**envelope(self._kind), **derived, **_for_json(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        from maskfuse import render

        return render.text_of(self)


@dataclass(frozen=True)
class Parity:
    """The outcome of one check. `detail` says why it failed or could not run."""

    status: Literal["passed", "failed", "not_run"]
    max_difference: float | None = None
    detail: str | None = None


# Stands for the check of a model that comes out as it went in, and so has nothing to be compared with.
NOTHING_REWRITTEN = Parity("not_run", detail="nothing was rewritten")


@dataclass(frozen=True)
class Fault:
    """Something that is wrong with the source itself, and so with the result too. `layer` is a layer's name."""

    code: str
    message: str
    layer: str | None = None

    @property
    def warning(self) -> str:
        """The fault as it stands among a report's warnings."""
        if self.layer is None:
            return self.message
        return f"{self.layer}: {self.message}"


@dataclass(frozen=True)
class Layer:
    """One direction of one recurrent layer, or a loop that turned out to be something else."""

    name: str
    form: str
    status: Literal["fused", "fusable", "kept", "native", "unchanged"]
    cell: str | None = None
    input_size: int | None = None
    hidden_size: int | None = None
    direction: str | None = None
    mask: str | None = None
    masked_output: str | None = None
    reason_code: str | None = None
    reason: str | None = None
    parity: Parity | None = None
    warnings: tuple[str, ...] = ()
    # What it was written as. Several are chosen among by the batch, at run time.
    lowerings: tuple[str, ...] = ()


@dataclass(frozen=True)
class QuantisedOutput:
    """How far int8 has moved one output. `spread` is how far the inputs move it, and `labels` counts the top ones."""

    output: str
    error: float | None
    spread: float | None
    labels: int
    labels_agreeing: int


@dataclass(frozen=True)
class Trial:
    """One way to write the model, and its median time while tuning."""

    lowering: str
    ms: float
    chosen: bool


@dataclass(frozen=True)
class InterfaceChange:
    """An input or an output that is not as in the source.

    `before` and `after` are its types, as in `float32 [?, 16]`, or None in a model that does not have it.
    """

    role: Literal["input", "output"]
    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Report(_Document):
    """What a conversion did. `parity` is the check of the whole model; `keras` is set for a Keras source."""

    _kind = "convert"
    _derived = ("confirmed", "ok", "objection")

    target: str
    provider: str
    layers: tuple[Layer, ...]
    nodes_before: int
    nodes_after: int
    opset_before: int
    opset_after: int
    parity: Parity
    keras: Parity | None = None
    warnings: tuple[str, ...] = ()
    runtime: str = "onnxruntime"
    # Recurrent layers that needed no rewrite.
    other_layers: tuple[Layer, ...] = ()
    assumed_binary: tuple[str, ...] = ()
    # The names of the layers whose results were changed on purpose.
    repaired: tuple[str, ...] = ()
    # The inputs that carry a streaming model from one chunk to the next.
    states: tuple[str, ...] = ()
    tuning: tuple[Trial, ...] = ()
    # The names of the layers that were given a mask.
    masked: tuple[str, ...] = ()
    # For a model with nothing to rewrite: whether ONNX Runtime loads and runs it.
    trial_run: Parity | None = None
    # The check of the int8 model against the float32 one.
    int8: Parity | None = None
    quantised: tuple[QuantisedOutput, ...] = ()
    # What would make it faster.
    advice: tuple[str, ...] = ()
    # For `stream`, `add_mask` and `repair`: the axis that was taken for time, by the name of its input.
    time_axes: dict[str, int] = field(default_factory=dict, hash=False)
    # Each of these is among the warnings too.
    faults: tuple[Fault, ...] = ()
    # For `stream`: a chunk's steps must be a multiple of `hop`, and each output is so many of its own steps late.
    hop: int | None = None
    delays: dict[str, int] = field(default_factory=dict, hash=False)
    interface: tuple[InterfaceChange, ...] = ()
    # False if the user has turned the check off.
    check_requested: bool = True
    # Whether the target's runtimes run a Loop.
    allows_loops: bool = True

    @property
    def ok(self) -> bool:
        """Whether `--strict` accepts the result."""
        return self.objection is None

    @property
    def objection(self) -> str | None:
        """Why `--strict` does not accept the result, or None if it does."""
        kept = [layer for layer in self.layers if layer.status != "fused" and not self._may_stay(layer)]
        if kept:
            return f"{len(kept)} of {len(self.layers)} layers were kept"
        if self.check_requested:
            layer_checks = [layer.parity for layer in self.layers]
            for check in (self.trial_run, self.parity, *layer_checks, self.keras, self.int8):
                if check and check.status != "passed" and check != NOTHING_REWRITTEN:
                    return f"the model was not confirmed: {check.detail}"
        if self.faults:
            return f"the source has a fault: {self.faults[0].warning}"
        return None

    def _may_stay(self, layer: Layer) -> bool:
        """Whether this is a loop that is no recurrent layer, as a CRF's is, in a model that may have loops."""
        return self.allows_loops and layer.reason_code == "not-recurrent"

    @property
    def confirmed(self) -> bool:
        """True only if every rewrite and the whole model were checked and passed."""
        checks = [self.parity, *(layer.parity for layer in self.layers if layer.status == "fused")]
        if self.int8:
            checks.append(self.int8)
        if self.keras and self.keras.status == "failed":
            return False
        return all(check is not None and check.status == "passed" for check in checks)


@dataclass(frozen=True)
class Result(_Printable):
    """A converted model, and what was done to it."""

    model: onnx.ModelProto = field(repr=False)
    report: Report
    # The files that the conversion has read, and whether the source had external data.
    _files_read: tuple[Path, ...] = field(default=(), repr=False, compare=False)
    _has_data_files: bool = field(default=False, repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model to a file as `maskfuse convert` does: whole or not at all, and never over its source.

        If the source had external data, or the model nears 2 GB, the weights go into `PATH.data`.
        Raises MaskfuseError if the file cannot be written.
        """
        from maskfuse.files.save import require_file_name, require_writable, save_model

        require_file_name(os.fspath(path))
        require_writable(Path(path), self._files_read)
        save_model(self.model, Path(path), external=self._has_data_files)

    def __str__(self) -> str:
        return str(self.report)


@dataclass(frozen=True)
class Obstacle:
    """The code and the message of an error that a conversion would end with."""

    code: str
    message: str


@dataclass(frozen=True)
class Inspection(_Document):
    """The layers of a model, with what a conversion would do to each."""

    _kind = "inspect"

    target: str
    layers: tuple[Layer, ...]
    nodes: int
    opset: int
    warnings: tuple[str, ...] = ()
    # Each of these is among the warnings too.
    faults: tuple[Fault, ...] = ()
    # What would stop the changes that were asked for, such as `stream`. The layers are listed without those changes.
    obstacles: tuple[Obstacle, ...] = ()
    # What the other changes would do to the inputs and outputs.
    interface: tuple[InterfaceChange, ...] = ()


@dataclass(frozen=True)
class Difference:
    """How far apart one output was, over all the inputs with one padding pattern."""

    pattern: str
    output: str
    max_difference: float | None
    passed: bool


@dataclass(frozen=True)
class Failure:
    """The worst disagreement in the first inputs that showed one. `inputs` replays it, and is not in the JSON."""

    pattern: str
    output: str
    message: str
    index: tuple[int, ...] | None = None
    row: int | None = None
    step: int | None = None
    passing_atol: float | None = None
    inputs: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class Comparison(_Document):
    """Whether two models agree. `grid` has an entry for each padding pattern and each output."""

    _kind = "check"
    _derived = ("passed",)

    provider: str
    parity: Parity
    grid: tuple[Difference, ...] = ()
    failure: Failure | None = None
    warnings: tuple[str, ...] = ()
    runtime: str = "onnxruntime"
    quantised: tuple[QuantisedOutput, ...] = ()

    @property
    def passed(self) -> bool:
        return self.parity.status == "passed"


@dataclass(frozen=True)
class Timing:
    """Medians of two models on one batch. A spread is the distance between the quartiles."""

    batch: int | None
    steps: int | None
    a_ms: float
    a_spread_ms: float
    b_ms: float
    b_spread_ms: float
    speedup: float
    rounds: int
    # With one model: the target that B was converted for.
    target: str | None = None
    # Whether each model's runs were replays of a CUDA graph.
    a_captured: bool = False
    b_captured: bool = False


@dataclass(frozen=True)
class CpuTiming:
    """The best median on the CPU for one batch, beside the best on the GPU."""

    batch: int | None
    steps: int | None
    # What was fastest on the CPU: a target, "the source", "model A" or "model B".
    fastest: str
    cpu_ms: float
    gpu_ms: float
    cpu_wins: bool


@dataclass(frozen=True)
class Benchmark(_Document):
    """The times of two models, or of one model under each target."""

    _kind = "bench"

    provider: str
    threads: int
    padding: str
    timings: tuple[Timing, ...]
    runtime: str = "onnxruntime"
    # Whether B is a streamed model. The times are then those of one step.
    per_step: bool = False
    # With one model: the command that writes the fastest, unless that is the source.
    command: str | None = None
    # With a GPU as the provider: an entry for each batch, unless the CPU cannot run the models.
    on_cpu: tuple[CpuTiming, ...] = ()
