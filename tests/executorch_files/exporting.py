"""Exports a case with ExecuTorch, and stores PyTorch's answers beside it for run_corpus.py."""

import argparse
import copy
import inspect
import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from executorch import exir
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from torch.utils._pytree import tree_leaves


class Model(torch.nn.Module):
    """`function(self, *args)`, with the given parts; plain tensors become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.nn.Module):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *args):
        return self.function(self, *args)


@dataclass
class Case:
    model: Callable | dict  # a module or a function of the inputs; or modules by method name
    steps: list[tuple]  # the inputs of each call; the first is the example
    dynamic: tuple | None = None
    options: dict | None = field(default_factory=dict)  # the partitioner's; None: no delegate
    partitioners: list | None = None
    config: dict = field(default_factory=dict)  # for ExecutorchBackendConfig
    methods: list[str] | None = None  # the one that each step calls
    getters: dict | None = None
    mutated: tuple[int, ...] = ()  # inputs that the model overwrites
    atol: float = 1e-4
    relative: bool = False  # `atol` is a share of the largest output


def lower(programs, case):
    partitioners = case.partitioners
    if partitioners is None:
        partitioners = [] if case.options is None else [VulkanPartitioner(case.options)]
    edge = exir.to_edge_transform_and_lower(
        programs,
        partitioner=partitioners,
        constant_methods=case.getters,
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )
    return edge.to_executorch(exir.ExecutorchBackendConfig(**case.config))


def write_case(folder, name, case):
    """Writes the case's files, and returns its entry for the manifest."""
    models = case.model if case.methods else {"forward": case.model}
    if not case.methods and not isinstance(case.model, torch.nn.Module):
        models = {"forward": Model(lambda _, *args: case.model(*args))}
    methods = case.methods or ["forward"] * len(case.steps)
    with torch.no_grad():
        programs = {}
        for method, model in models.items():
            model, example = copy.deepcopy((model, case.steps[methods.index(method)]))
            dynamic = (case.dynamic,) if case.dynamic and isinstance(model, Model) else case.dynamic
            programs[method] = torch.export.export(model, example, dynamic_shapes=dynamic)
        lowered = lower(programs, case)
        arrays = {}
        for step, (method, inputs) in enumerate(zip(methods, case.steps)):
            given = copy.deepcopy(inputs)
            outputs = tree_leaves(models[method](*given))
            outputs = copy.deepcopy([*(given[index] for index in case.mutated), *outputs])
            arrays |= {f"in{step}_{i}": np.asarray(x) for i, x in enumerate(tree_leaves(inputs))}
            arrays |= {f"out{step}_{i}": np.asarray(x) for i, x in enumerate(outputs)}
    (folder / f"{name}.pte").write_bytes(lowered.buffer)
    np.savez_compressed(folder / f"{name}.npz", **arrays)
    scale = max(abs(x).max() for key, x in arrays.items() if "out" in key) if case.relative else 1
    entry = {"name": name, "method": case.methods or "forward", "steps": len(case.steps)}
    entry |= {"atol": case.atol * float(scale), "rtol": 0 if case.relative else 1e-4}
    for data in getattr(lowered, "_tensor_data", {}).values():
        entry["data_file"] = f"{name}.ptd"
        (folder / entry["data_file"]).write_bytes(bytes(data))
    return entry


def main(namespace, default_folder=None):
    """Exports each function of `namespace` that is annotated to return a `Case`."""
    parser = argparse.ArgumentParser(description=namespace["__doc__"])
    parser.add_argument("--folder", type=Path, default=default_folder, required=not default_folder)
    parser.add_argument("--prefix", default="", help="put before each file's name")
    parser.add_argument("names", nargs="*", help="default: every case")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    options.folder.mkdir(parents=True, exist_ok=True)
    manifest = options.folder / "manifest.json"
    for name, make in namespace.items():
        is_case = inspect.isfunction(make) and make.__annotations__.get("return") is Case
        if not is_case or name.startswith("_") or name not in (options.names or [name]):
            continue
        torch.manual_seed(0)
        try:
            entry = write_case(options.folder, options.prefix + name, make())
        except Exception as error:
            print(f"{name}: the exporter failed: {type(error).__name__}: {str(error)[:300]}")
            continue
        entries = json.loads(manifest.read_text())["cases"] if manifest.exists() else []
        by_name = {item["name"]: item for item in [*entries, entry]}
        lines = ",\n".join(json.dumps(by_name[key]) for key in sorted(by_name))
        manifest.write_text(f'{{"cases": [\n{lines}\n]}}\n')
        print(entry["name"], flush=True)
