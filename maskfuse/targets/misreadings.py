"""Native nodes that other runtimes run with wrong numbers, or refuse. The tests run each of these."""

from __future__ import annotations

from maskfuse.ir.recurrence import Cell


def warning(cell: Cell, remedy: str) -> list[str]:
    if not (part := cell.unusual_part):
        return []
    return [
        f"tract, MNN, OpenCV or OpenVINO may run this {cell.kind} with {part} wrongly, or refuse it; for them, {remedy}"
    ]
