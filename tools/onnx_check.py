"""Checks `overdub run` against ONNX's own node tests, and our exports against ONNX Runtime.

    tools/onnx_check.py target/debug/overdub [--exports FOLDER] [--only REGEX]

It needs the packages of .ci/requirements.txt. The library's tests write their exports to the folder
that OVERDUB_EXPORTS names.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from ml_dtypes import bfloat16
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx_cases import further_models
from onnx_quantized import quantized_models

Array = np.ndarray[Any, Any]
TYPES = {
    "F32": np.float32,
    "F64": np.float64,
    "F16": np.float16,
    "BF16": bfloat16,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
# The node tests whose expected values come from NumPy's random numbers, unless the ratio is 0.
RANDOM = "bernoulli|training_dropout"
# Of the 1,843 node tests of onnx 1.24 that are counted, this many must pass.
LEAST_PASSED = 1780
COUNTED = "node tests"
OTHERS = "node tests that are random, or have other types"
FURTHER = "further tests"


def save(path: Path, arrays: dict[str, Array]) -> None:
    """As safetensors, which holds bfloat16."""
    names = {np.dtype(dtype): name for name, dtype in TYPES.items()}
    header, body = {}, b""
    for name, x in arrays.items():
        span = [len(body), len(body) + x.nbytes]
        header[name] = {"dtype": names[x.dtype], "shape": x.shape, "data_offsets": span}
        body += x.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def load(path: Path) -> dict[str, Array]:
    contents = path.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    header, body = json.loads(contents[8:start]), contents[start:]
    return {
        name: np.frombuffer(body[slice(*x["data_offsets"])], TYPES[x["dtype"]]).reshape(x["shape"])
        for name, x in header.items()
        if name != "__metadata__"
    }


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    rtol: float
    atol: float

    def arrays(self, values: Sequence[Any]) -> list[Array] | None:
        """There are none if one has a type that our tensors lack."""
        found = [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in values]
        is_ours = all(getattr(x, "dtype", None) in TYPES.values() for x in found)
        return [np.asarray(x) for x in found] if is_ours else None

    def is_counted(self) -> bool:
        """Whether all its inputs and outputs are tensors of our types, but for bf16 and i8."""
        arrays = self.arrays([*self.inputs, *self.outputs])
        return arrays is not None and all(x.dtype not in (bfloat16, np.int8) for x in arrays)

    def run(self, command: str) -> tuple[str, str]:
        """Whether it was `passed`, `refused`, `rounded` differently or `wrong`, and why."""
        graph = self.model.graph
        inputs = dict(
            zip((x.name for x in graph.input), self.arrays(self.inputs) or [], strict=False)
        )
        with tempfile.TemporaryDirectory() as name:
            model, given, out = (Path(name, file) for file in ("m.onnx", "x", "y.safetensors"))
            onnx.save(self.model, model)
            save(given, inputs)
            arguments = [command, "run", model, "--inputs", given, "--out", out]
            done = subprocess.run(
                [*map(str, arguments)], capture_output=True, text=True, timeout=120
            )
            if done.returncode:
                is_clear = done.returncode == 1 and re.fullmatch("error: .+\n", done.stderr)
                return "refused" if is_clear else "wrong", done.stderr.strip()
            found = load(out)
        for port, expected in zip(graph.output, self.arrays(self.outputs) or [], strict=True):
            if re.search(RANDOM, self.name) and "zero_ratio" not in self.name:
                # Only the type and the shape can be checked.
                expected = np.zeros_like(expected)
                found[port.name] = np.zeros_like(found[port.name])
            if fault := difference(found[port.name], expected, self.rtol, self.atol):
                # The reference has rounded too: to 16 bits inside an operator, where we only do so
                # at its end, or to 32 bits in a Fourier transform whose exact result is 0.
                rtol = self.rtol * (2 if expected.dtype == np.float16 else 1)
                is_rounding = not difference(found[port.name], expected, rtol, 2 * self.atol)
                return "rounded" if is_rounding else "wrong", f"{port.name}: {fault}"
        return "passed", ""


def difference(ours: Array, expected: Array, rtol: float, atol: float) -> str:
    if (ours.dtype, ours.shape) != (expected.dtype, expected.shape):
        return f"{ours.dtype}{ours.shape} isn't {expected.dtype}{expected.shape}"
    if ours.dtype.kind in "iub":
        return "" if np.array_equal(ours, expected) else f"{ours} isn't {expected}"
    # ONNX's own runner allows bfloat16 the same.
    rtol = max(rtol, 2**-6) if ours.dtype == bfloat16 else rtol
    a, b = ours.astype(np.float64), expected.astype(np.float64)
    is_near = np.allclose(a, b, rtol, atol, equal_nan=True)
    return "" if is_near else f"off by {np.nanmax(np.abs(a - b))}: {a.ravel()[:6]}, {b.ravel()[:6]}"


def node_cases() -> Iterator[Case]:
    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    for test in tests:
        assert test.model and test.data_sets
        yield Case(test.name, test.model, *test.data_sets[0], test.rtol, test.atol)


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    # Without VNNI, its fast int8 kernels saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def further_cases() -> Iterator[Case]:
    """Settings and operators that the node tests leave out, with ONNX Runtime's results."""
    for name, model, inputs in [*further_models(), *quantized_models()]:
        outputs = session(model).run(None, inputs)
        for port, y in zip(model.graph.output, outputs, strict=True):
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(y.dtype)
        # ONNX Runtime's transform of a length that isn't a power of two is the less exact.
        atol = 1e-4 if name.startswith(("DFT", "STFT")) else 1e-5
        yield Case(name, model, [*inputs.values()], outputs, 1e-4, atol)


def cause(refusal: str) -> str:
    """An error, without the file's name and the advice."""
    listed = re.search("it has what isn't supported: (.*)\\. Export", refusal)
    return listed[1] if listed else re.sub(r"^error: (\S+\.onnx: )?", "", refusal)


def check_group(group: str, cases: list[Case], command: str) -> Counter[str]:
    """Prints every fault, the causes of the refusals, and the count of each outcome."""
    with ThreadPoolExecutor(2) as pool:
        results = [*pool.map(lambda case: case.run(command), cases)]
    refusals = defaultdict[str, list[str]](list)
    for case, (outcome, reason) in zip(cases, results, strict=True):
        if outcome == "refused":
            refusals[cause(reason)].append(case.name)
        elif outcome != "passed":
            print(f"{outcome}: {case.name}: {reason}")
    for reason, names in sorted(refusals.items()) if group != OTHERS else []:
        print(f"refused: {len(names)}, such as {names[0]}: {reason}")
    counts = Counter(outcome for outcome, _ in results)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"{len(cases)} {group}: {summary}\n")
    return counts


def check_runs(command: str, only: str) -> bool:
    groups: dict[str, list[Case]] = {COUNTED: [], OTHERS: [], FURTHER: [*further_cases()]}
    for case in node_cases():
        is_counted = case.is_counted() and not re.search(RANDOM, case.name)
        groups[COUNTED if is_counted else OTHERS].append(case)
    counts = {
        group: check_group(group, [case for case in cases if re.search(only, case.name)], command)
        for group, cases in groups.items()
    }
    return (
        not any(outcomes["wrong"] for outcomes in counts.values())
        and not counts[FURTHER]["refused"]
        and (bool(only) or counts[COUNTED]["passed"] >= LEAST_PASSED)
    )


def check_exports(folder: Path) -> bool:
    """Each model has an .npz beside it, with its inputs and its expected `output`."""
    paths, faults = sorted(folder.glob("*.onnx")), 0
    for path in paths:
        model, inputs = onnx.load(path), dict(np.load(path.with_suffix(".npz")))
        expected = inputs.pop("output")
        try:
            onnx.checker.check_model(model, full_check=True)
            # At its defaults, as users run it.
            [found] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
            scale = np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max(initial=1)
            fault = difference(found, expected.astype(found.dtype), 0, 5e-5 * scale)
        except Exception as error:
            fault = str(error)
        if fault:
            faults += 1
            print(f"wrong: {path.name}: {fault}")
    print(f"exports: {len(paths) - faults} of {len(paths)} pass the checker and match")
    return bool(paths) and not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", help="the overdub binary")
    parser.add_argument("--exports", type=Path, metavar="FOLDER")
    parser.add_argument("--only", default="", metavar="REGEX", help="the tests to run, by name")
    options = parser.parse_args()
    results = [check_runs(options.command, options.only)]
    results += [check_exports(options.exports)] if options.exports else []
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
