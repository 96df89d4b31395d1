"""The peers: ONNX Runtime's WebGPU provider at its best, and PyTorch replaying a CUDA graph."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def export_onnx(model: Any, x: Any, path: Path) -> None:
    import torch

    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")  # with SDPA, an IsNaN node lands on the CPU
    torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], verbose=False)


@functools.cache
def _webgpu_device() -> Any:
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"  # containers hide the GPU from sysfs
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as provider

    ort.set_default_logger_severity(3)
    ort.register_execution_provider_library("webgpu", provider.get_library_path())
    return next(d for d in ort.get_ep_devices() if d.ep_name == provider.get_ep_name())


def open_webgpu_session(model: Path | bytes, capture: bool) -> Any:
    import onnxruntime as ort

    flag = "1" if capture else "0"
    settings = {"enableGraphCapture": flag, "enableInt64": flag, "validationMode": "disabled"}
    options = ort.SessionOptions()
    options.enable_mem_pattern = False
    options.add_provider_for_devices([_webgpu_device()], settings)
    return ort.InferenceSession(model, options, enable_fallback=False)


def onnx_runtime_calls(path: Path, x: np.ndarray[Any, Any]) -> list[Callable[[], Any]]:
    """A plain session's call, and that of one with graph capture and fixed device buffers."""
    plain = open_webgpu_session(path, False)
    (y,) = plain.run(None, {"x": x})
    session = open_webgpu_session(path, True)
    on_gpu = [
        session.create_ortvalue_from_shape_and_type(a.shape, a.dtype.type, "webgpu") for a in (x, y)
    ]
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", on_gpu[0])
    binding.bind_ortvalue_output("y", on_gpu[1])

    def replay() -> Any:
        on_gpu[0].update_inplace(x)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    return [lambda: plain.run(None, {"x": x}), replay]


def cuda_graph_call(model: Any, x: Any) -> Callable[[], Any]:
    """For a model on the GPU and an input on the host. Float32 is float32 proper: TF32 is off."""
    import torch

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    on_gpu, graph = x.cuda(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(2):
            model(on_gpu)
        with torch.cuda.graph(graph):
            y = model(on_gpu)

    def replay(weights: Any = model) -> Any:  # the graph holds only their addresses
        on_gpu.copy_(x)
        graph.replay()
        return y.cpu()

    return replay
