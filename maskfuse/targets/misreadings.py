"""Native nodes that other runtimes run with wrong numbers, or refuse. tests/test_elsewhere.py runs each of these."""

from __future__ import annotations

from maskfuse.ir.recurrence import DEFAULT_ACTIVATIONS, Cell


def warnings(cell: Cell, remedy: str, needs_lengths: bool = False) -> list[str]:
    faults = []
    if cell.activations != DEFAULT_ACTIVATIONS[cell.kind]:
        names = ", ".join(activation.name for activation in cell.activations)
        faults.append(f"tract and MNN ignore its activations ({names}), and OpenCV and OpenVINO may refuse them")
    if cell.kind == "GRU" and cell.reset_bias is None:
        faults.append("MNN ignores reset_after=False")
    if cell.has_peepholes:
        faults.append("OpenVINO ignores its peepholes, and MNN refuses them")
    if needs_lengths:
        faults.append("its final cell state needs sequence_lens, which OpenVINO, OpenCV and MNN ignore")
    return (
        [f"this {cell.kind} is not right in every runtime: {'; '.join(faults)}. For those, {remedy}"] if faults else []
    )
