"""The peers: ONNX Runtime's WebGPU provider at its best, and PyTorch replaying a CUDA graph."""

import functools
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import median_ms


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


def time_onnx_runtime(path: Path, x: np.ndarray[Any, Any]) -> dict[str, float]:
    """The better of a plain session and one with graph capture and fixed device buffers."""
    import onnxruntime  # noqa: F401 - importing is no part of opening

    start = time.perf_counter()
    plain = open_webgpu_session(path, False)
    (y,) = plain.run(None, {"x": x})
    first = time.perf_counter() - start
    best = median_ms(lambda: plain.run(None, {"x": x}), 0.2)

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

    return {"ort_ms": min(best, median_ms(replay)), "ort_first_s": first}


def time_cuda_graph(model: Any, x: Any) -> float:
    """In float32 proper: TF32 is off."""
    import torch

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    model, on_gpu, graph = model.cuda(), x.cuda(), torch.cuda.CUDAGraph()
    with torch.inference_mode():
        for _ in range(3):
            model(on_gpu)
        with torch.cuda.graph(graph):
            y = model(on_gpu)

        def replay() -> Any:
            on_gpu.copy_(x)
            graph.replay()
            return y.cpu()

        return median_ms(replay, 0.3)
