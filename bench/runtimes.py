"""The inference peers, ONNX Runtime and OpenVINO."""

from collections.abc import Callable
from typing import Any

import numpy as np
from workloads import Work

Arrays = dict[str, np.ndarray[Any, Any]]


def onnx_runtime(work: Work, inputs: Arrays, threads: int) -> Callable[[], Arrays]:
    import onnxruntime

    path, options = work["file"], onnxruntime.SessionOptions()
    if work.get("is_exact"):
        # Without VNNI, its fast int8 kernels saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.intra_op_num_threads = threads
    for port in onnxruntime.InferenceSession(path).get_inputs():
        for name, size in zip(port.shape, inputs[port.name].shape, strict=True):
            if isinstance(name, str):
                options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options)
    names = [port.name for port in session.get_outputs()]
    return lambda: dict(zip(names, session.run(names, inputs), strict=True))


def open_vino(work: Work, inputs: Arrays, threads: int) -> Callable[[], Arrays]:
    import openvino

    core = openvino.Core()
    model = core.read_model(work["file"])
    model.reshape({name: list(x.shape) for name, x in inputs.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY"}
    if not work.get("is_bf16"):
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    settings |= {"INFERENCE_NUM_THREADS": str(threads), "ENABLE_HYPER_THREADING": "YES"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def step() -> Arrays:
        results = request.infer(inputs, share_inputs=True, share_outputs=True)
        return {port.any_name: y for port, y in results.items()}

    return step


RUNTIMES = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
