"""Every option, declared once, and the settings of one run.

An option is a field of one of the groups below. A function or a command takes whole groups, so a new field appears in
their signatures, their flags and `Options` with no other change. A field made by `option` has a flag too.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

from maskfuse.errors import UsageError
from maskfuse.flags import Section, flattened, option, read_named_axis, read_named_sizes, read_sizes
from maskfuse.runtime import REFERENCE, RUNTIMES, RuntimeName
from maskfuse.targets import TARGETS, TargetName, target_named

if TYPE_CHECKING:
    from maskfuse.targets.base import Target

Provider = Literal["cpu", "cuda"]
# The builds of TensorFlow that trace cuDNN nodes. They differ in the order of the gates.
Build = Literal["nvidia", "rocm", "apple"]
MaskedSteps = Literal["zero", "previous"]
Padding = Literal["end", "front", "holes", "full"]

PROVIDERS: tuple[Provider, ...] = get_args(Provider)
BUILDS: tuple[Build, ...] = get_args(Build)
MASKED_STEPS: tuple[MaskedSteps, ...] = get_args(MaskedSteps)
PADDINGS: tuple[Padding, ...] = get_args(Padding)

_T = TypeVar("_T")
Inputs = Mapping[str, Any] | str | os.PathLike[str]
Shapes = Mapping[str, Sequence[int]]
Progress = Callable[[str], None]

# The settings of a flag that gives the sizes of one input, and is repeated for others.
_SIZES_BY_NAME: dict[str, Any] = {
    "type": read_named_sizes,
    "action": "append",
    "collect": dict,
    "metavar": "NAME:D,D,...",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class TargetOption:
    # None leaves the choice to `Options.target_name`.
    target: TargetName | None = option(None, Section.SPEED, "what to write for (default: generic)", choices=TARGETS)


@dataclass(frozen=True, kw_only=True, eq=False)
class SpeedOptions:
    threads: int | None = option(
        None, Section.SPEED, "the threads that it will run on (default: all cores)", type=int, metavar="N"
    )
    int8: bool = option(
        False, Section.SPEED, "store the weights as int8, and compute so if that is faster", action="store_true"
    )
    tune: bool = option(
        False, Section.SPEED, "time each way to write it on this machine, and write the fastest", action="store_true"
    )
    batch: int | None = option(None, Section.SPEED, "the batch size to tune for (default: 32)", type=int, metavar="N")


@dataclass(frozen=True, kw_only=True, eq=False)
class SizeOptions:
    fix: Shapes | None = option(
        None,
        Section.FACTS,
        "pin an input's sizes in the model; -1 leaves an axis as it is",
        doc='the sizes to pin for each input, as in {"x": [1, 50]}; -1 leaves an axis as it is',
        **_SIZES_BY_NAME,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class FactOptions:
    """What the user knows of a model, and its file does not show."""

    assume_binary: Sequence[str] = option(
        (),
        Section.FACTS,
        "promise that an input holds only 0 and 1",
        doc="the names of inputs that hold only 0 and 1",
        action="append",
        metavar="NAME",
    )
    traced_on: Build | None = option(
        None, Section.FACTS, "the build of TensorFlow that traced a model's cuDNN nodes", choices=BUILDS
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class RepairOptions:
    """The options that change what a model computes, and leave its inputs and outputs as they are."""

    repair: bool = option(
        False, Section.CHANGES, "mend an exporter's fault, as sequence_lens = sum(mask)", action="store_true"
    )
    masked_steps: MaskedSteps | None = option(
        None, Section.CHANGES, "for --repair: what a layer emits at a masked step", choices=MASKED_STEPS
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class ChangeOptions(RepairOptions):
    """The options that change what a model computes."""

    add_mask: str | Sequence[str] | None = option(
        None,
        Section.CHANGES,
        "ignore the padding that this input marks: lengths, booleans or ids; repeat it for each sequence",
        action="append",
        metavar="NAME[=INPUT]",
        doc="the name of an input that marks padding to ignore (lengths, booleans or ids), or a list of names",
    )
    dynamic: bool = option(
        False, Section.CHANGES, "free a batch and a number of steps that are built in", action="store_true"
    )
    stream: bool = option(
        False, Section.CHANGES, "make the states inputs and outputs, to run in chunks", action="store_true"
    )
    time_axis: Mapping[str, int] | None = option(
        None,
        Section.CHANGES,
        "the axis of time of an input, where the graph does not show it",
        type=read_named_axis,
        action="append",
        collect=dict,
        metavar="NAME:N",
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckSwitch:
    check: bool = option(
        True,
        Section.RUNNING,
        "do not confirm the result",
        flag="--no-check",
        action="store_false",
        doc="False skips the confirmation of the result",
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class RunningOptions:
    """Where models are run, and on which inputs."""

    inputs: Inputs | None = option(
        None,
        Section.RUNNING,
        "use these inputs in place of generated ones",
        type=Path,
        metavar="FILE.npz",
        doc="arrays by name, or the path of an .npz file, to use in place of generated inputs",
    )
    shapes: Shapes | None = option(
        None,
        Section.RUNNING,
        "set a generated input's shape",
        flag="--shape",
        doc='the shapes of generated inputs, as in {"x": [2, 50]}',
        **_SIZES_BY_NAME,
    )
    provider: Provider = option("cpu", Section.RUNNING, "where ONNX Runtime runs (default: cpu)", choices=PROVIDERS)
    runtime: RuntimeName = option(REFERENCE, Section.RUNNING, "where to run (default: onnxruntime)", choices=RUNTIMES)


@dataclass(frozen=True, kw_only=True, eq=False)
class ToleranceOptions:
    atol: float | None = option(
        None, Section.RUNNING, "absolute tolerance (default: 1e-5 for float32)", type=float, metavar="X"
    )
    rtol: float | None = option(
        None, Section.RUNNING, "relative tolerance (default: 1e-4 for float32)", type=float, metavar="X"
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class ProgressOption:
    progress: Progress | None = field(
        default=None, metadata={"doc": "a function that gets a short message at each stage"}
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class DumpOption:
    dump: str | os.PathLike[str] | None = option(
        None, Section.DEBUGGING, "write the graph into this folder after each pass that changes it", metavar="FOLDER"
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """What `bench` times."""

    batches: Sequence[int] = option(
        (1, 32, 256),
        Section.TIMING,
        "the batch sizes (default: 1 32 256)",
        flag="--batch",
        type=read_sizes,
        nargs="+",
        collect=flattened,
        metavar="N",
    )
    steps: int | None = option(
        None, Section.TIMING, "the steps, if dynamic (default: 64, or 1 for a streamed model)", type=int, metavar="N"
    )
    padding: Padding = option("end", Section.TIMING, "where the padding is (default: end)", choices=PADDINGS)
    threads: int = option(1, Section.TIMING, "the threads to run on (default: 1)", type=int, metavar="N")
    seconds: float = option(1.0, Section.TIMING, "least time for each batch (default: 1)", type=float, metavar="X")

    def __post_init__(self) -> None:
        """Raises UsageError for an unknown padding, a count below 1, or a bad number of seconds."""
        require_one_of("padding", self.padding, PADDINGS)
        counts = [*self.batches, self.threads]
        if self.steps is not None:
            counts.append(self.steps)
        if not self.batches or min(counts) < 1 or not 0 <= self.seconds < math.inf:
            raise UsageError("batch sizes, steps and threads must be at least 1, and seconds at least 0")


# What each function and its command take. A dataclass lists the fields of its last base first.


@dataclass(frozen=True, kw_only=True, eq=False)
class ConvertOptions(
    DumpOption,
    ProgressOption,
    ToleranceOptions,
    RunningOptions,
    CheckSwitch,
    ChangeOptions,
    FactOptions,
    SizeOptions,
    SpeedOptions,
    TargetOption,
):
    """The options of `fuse`, `from_keras` and `maskfuse convert`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class InspectOptions(ChangeOptions, FactOptions, SizeOptions, TargetOption):
    """The options of `inspect`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckOptions(ProgressOption, ToleranceOptions, RunningOptions):
    """The options of `check`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BenchOptions(FactOptions, SizeOptions, ProgressOption, RunningOptions, Workload):
    """The options of `bench`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PluginOptions(
    DumpOption,
    ProgressOption,
    RepairOptions,
    FactOptions,
    ToleranceOptions,
    RunningOptions,
    SpeedOptions,
    TargetOption,
    CheckSwitch,
):
    """The options of the tf2onnx plugin's `Rewriter`: all that leave a model's inputs and outputs as they are."""

    def __post_init__(self) -> None:
        Options.of(self)  # a bad option is an error at once, and not a warning in the middle of an export


@dataclass(frozen=True, kw_only=True)
class Options(ConvertOptions):
    """The validated settings of one run: the user's options, and those that only maskfuse sets."""

    # These two are for tf2onnx's graphs, which keep their opset and have no way to leave an output unnamed.
    may_raise_opset: bool = True
    names_all_outputs: bool = False
    # Whether the options are for several models, so that an input's name applies only to the models that have it.
    is_shared: bool = False

    @staticmethod
    def of(given: ConvertOptions | InspectOptions | CheckOptions | BenchOptions | PluginOptions) -> Options:
        """The settings for the options of one function. What that function does not take keeps its default."""
        names = {each.name for each in fields(given)} & {each.name for each in fields(Options)}
        return Options(**{name: getattr(given, name) for name in names})

    def __post_init__(self) -> None:
        """Raises UsageError for a malformed option, or for options that contradict each other."""
        self._validate_choices()
        self._validate_running()
        self._validate_speed()
        self._validate_changes()
        if isinstance(self.assume_binary, str):
            raise UsageError(f"assume_binary takes a list of input names, such as [{self.assume_binary!r}]")
        names_a_folder = isinstance(self.dump, (str, os.PathLike)) and self.dump != ""
        if self.dump is not None and not names_a_folder:
            raise UsageError(f"dump takes the name of a folder, not {self.dump!r}")

    def _validate_choices(self) -> None:
        require_one_of("runtime", self.runtime, RUNTIMES)
        require_one_of("target", self.target_name, TARGETS)
        require_one_of("provider", self.provider, PROVIDERS)
        if self.traced_on is not None:
            require_one_of("traced_on", self.traced_on, BUILDS)

    def _validate_running(self) -> None:
        """Raises UsageError for a bad tolerance, or for options of the check that contradict each other."""
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise UsageError(f"{name} must be zero or a positive number, not {value}")
        if self.inputs is not None and self.shapes:
            raise UsageError("give inputs or shapes, not both: shapes only apply to generated inputs")
        if self.runtime != REFERENCE and self.provider != "cpu":
            raise UsageError(f"provider {self.provider} is for ONNX Runtime; {self.runtime} is run on the CPU")

    def _validate_speed(self) -> None:
        if self.batch is not None and not (self.tune and self.batch >= 1):
            raise UsageError("batch is for tune, and must be at least 1")
        if self.threads is not None and self.threads < 1:
            raise UsageError("threads must be at least 1")

    def _validate_changes(self) -> None:
        """Raises UsageError if `masked_steps` or `time_axis` is malformed, or lacks the option that it serves."""
        if self.masked_steps is not None:
            require_one_of("masked_steps", self.masked_steps, MASKED_STEPS)
            if not self.repair:
                raise UsageError("--masked-steps is for --repair")
        if self.time_axis is None:
            return
        if not _is_axis_by_name(self.time_axis):
            raise UsageError('time_axis takes the axis for the name of each input, such as {"x": 1}')
        if self.time_axis and not (self.stream or self.masks or self.dynamic or self.fix):
            raise UsageError("--time-axis is for --stream and --add-mask, and for --dynamic and --fix")

    @property
    def masks(self) -> Sequence[str]:
        """What `add_mask` asks for, as a list."""
        if isinstance(self.add_mask, str):
            return [self.add_mask]
        return self.add_mask or []

    @property
    def target_name(self) -> str:
        """The target that was asked for, or else the default for the runtime and for tuning."""
        if self.target is not None:
            return self.target
        if self.runtime != REFERENCE:
            return "portable"
        return self.provider if self.tune else "generic"

    def for_inputs(self, names: Collection[str]) -> Options:
        """The options for one of several models: what they say of inputs other than `names` is left out."""
        if not self.is_shared:
            return self
        return replace(
            self,
            fix=_only(self.fix, names),
            shapes=_only(self.shapes, names),
            time_axis=_only(self.time_axis, names),
            assume_binary=[name for name in self.assume_binary if name in names],
        )

    def made_target(self) -> Target:
        return target_named(self.target_name, self.threads, self.int8, self.stream)

    def announce(self, message: str) -> None:
        """Tells the caller's `progress` function, if there is one, what is being done."""
        if self.progress:
            self.progress(message)


def _is_axis_by_name(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(axis, int) for axis in value.values())


def _only(by_name: Mapping[str, _T] | None, names: Collection[str]) -> dict[str, _T]:
    if by_name is None:
        return {}
    return {name: value for name, value in by_name.items() if name in names}


def require_one_of(name: str, value: str, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
