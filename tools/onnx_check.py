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
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from ml_dtypes import bfloat16
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx_cases import further_models

Array = np.ndarray[Any, Any]
TYPES = {
    "F32": np.float32,
    "F64": np.float64,
    "F16": np.float16,
    "BF16": bfloat16,
    "I64": np.int64,
    "I32": np.int32,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
LEAST_SHARE = 0.95


def supported_operators() -> set[str]:
    """Those that the manual promises."""
    manual = (Path(__file__).parents[1] / "docs/onnx.md").read_text()
    return set(re.findall(r"\w+", manual.split("## Operators")[1].split("\n\n")[1]))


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

    def is_promised(self, operators: set[str]) -> bool:
        nodes = self.model.graph.node
        is_known = all(node.op_type in operators and not node.domain for node in nodes)
        ports = [*self.model.graph.input, *self.model.graph.output]
        is_plain = all(port.type.HasField("tensor_type") for port in ports)
        return is_known and is_plain and self.arrays([*self.inputs, *self.outputs]) is not None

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
            if fault := difference(found[port.name], expected, self.rtol, self.atol):
                # The reference rounds to 16 bits inside an operator too, and we only at its end.
                is_rounding = expected.dtype == np.float16 and not difference(
                    found[port.name], expected, 2 * self.rtol, self.atol
                )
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
    return onnxruntime.InferenceSession(model.SerializeToString())


def further_cases() -> Iterator[Case]:
    """Settings that the node tests leave out, with ONNX Runtime's results."""
    for name, model, inputs in further_models():
        yield Case(name, model, [*inputs.values()], session(model).run(None, inputs), 1e-4, 1e-5)


def check_runs(command: str, only: str) -> bool:
    operators = supported_operators()
    groups = {"node tests": node_cases(), "further tests": further_cases()}
    counts = Counter[tuple[str, str]]()
    for group, every in groups.items():
        cases = [case for case in every if re.search(only, case.name)]
        with ThreadPoolExecutor(2) as pool:
            outcomes = pool.map(lambda case: case.run(command), cases)
        for case, (outcome, reason) in zip(cases, outcomes, strict=True):
            kind = group if case.is_promised(operators) else "other node tests"
            counts[kind, outcome] += 1
            if outcome != "passed" and (outcome != "refused" or kind == group):
                print(f"{outcome}: {case.name}: {reason}")
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind}: {count} {outcome}")
    promised = sum(count for (kind, _), count in counts.items() if kind == "node tests")
    faults = [count for (_, outcome), count in counts.items() if outcome == "wrong"]
    return (
        not faults
        and not counts["further tests", "refused"]
        and counts["node tests", "passed"] >= LEAST_SHARE * promised
    )


def check_exports(folder: Path) -> bool:
    """Each model has an .npz beside it, with its inputs and its expected `output`."""
    paths, faults = sorted(folder.glob("*.onnx")), 0
    for path in paths:
        model, inputs = onnx.load(path), dict(np.load(path.with_suffix(".npz")))
        expected = inputs.pop("output")
        try:
            onnx.checker.check_model(model, full_check=True)
            [found] = session(model).run(None, inputs)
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
