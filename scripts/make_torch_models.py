"""Export the hand-written PyTorch loops into models/exporters/pytorch. Needs torch and onnxscript."""

from __future__ import annotations

import argparse
import io

import onnx
import torch
from reference_files import MODELS, drop_stack_traces, store
from torch_definitions import TORCH_DEFINITIONS, TorchDefinition


def export(definition: TorchDefinition, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> onnx.ModelProto:
    names = list(definition.feeds)
    options = {"input_names": names, "output_names": ["y"], "opset_version": definition.opset}
    if definition.exporter == "dynamo":
        shapes = None if definition.fixed_batch else [{0: torch.export.Dim("batch")}] * len(inputs)
        exported: onnx.ModelProto
        exported = torch.onnx.export(module, inputs, dynamo=True, dynamic_shapes=shapes, **options).model_proto
        return exported
    is_scripted = definition.exporter == "scripted"
    free = {**({} if definition.fixed_batch else {0: "batch"}), **({1: "steps"} if is_scripted else {})}
    axes = {name: {a: size for a, size in free.items() if a < x.dim()} for name, x in zip(names, inputs, strict=True)}
    file = io.BytesIO()
    source = torch.jit.script(module) if is_scripted else module
    torch.onnx.export(source, inputs, file, dynamo=False, dynamic_axes=axes, **options)
    return onnx.load_from_string(file.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the models to export (default: all)")
    names = parser.parse_args().names
    if unknown := set(names) - set(TORCH_DEFINITIONS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    for name in names or TORCH_DEFINITIONS:
        definition = TORCH_DEFINITIONS[name]
        torch.manual_seed(0)
        module, inputs = definition.module().eval(), tuple(map(torch.from_numpy, definition.feeds.values()))
        exported = export(definition, module, inputs)
        drop_stack_traces(exported.graph)
        outputs = [module(*inputs).detach().numpy()]
        store(MODELS / "exporters" / "pytorch" / f"{name}.onnx", exported, definition.feeds, outputs)
        print(f"pytorch/{name}", flush=True)


if __name__ == "__main__":
    main()
