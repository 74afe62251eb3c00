"""The command's arguments, from its help, and its JSON keys, from running it on stored files."""

import gzip
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from api_library import features

# Between them, they print every key.
RUNS = [
    "demo --epochs 1",
    "train bands --out new --epochs 1",
    "train boxes --out new --epochs 1 --from-scratch --backbone mobilenetv3-small --resolution 32",
    "evaluate small-cnn bands",
    "evaluate detector boxes",
    "predict small-cnn photo.png",
    "predict detector photo.png",
    "export small-cnn --out model.onnx",
    "run model.onnx --inputs image.safetensors --out scores.npz",
    "bench model.onnx",
    "bench mobilenetv3-small",
    "tune model.onnx",
    "devices",
    "devices --check --device cpu",
]
# The keys inside these are the user's own names.
BY_NAME = {"classes", "scores", "inputs", "outputs"}


def keys(value: object, path: str = "") -> Iterator[str]:
    if isinstance(value, list):
        for element in value:
            yield from keys(element, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            own = f"{path}.{'*' if path.rpartition('.')[2] in BY_NAME else key}"
            yield own
            yield from keys(inner, own)


def prepare(folder: Path, stored: Path) -> None:
    shutil.copytree(stored, folder, dirs_exist_ok=True)
    for name in ("small-cnn", "detector"):
        (folder / name).write_bytes(
            gzip.decompress((stored / f"{name}.safetensors.gz").read_bytes())
        )
    (folder / "boxes").mkdir()
    for name in "abc":
        (folder / f"boxes/{name}.png").write_bytes(
            (stored / "photo.png").read_bytes() + name.encode()
        )
    rows = [f"{name}.png,red,10,10,30,30\n" for name in "abc"]
    (folder / "boxes/labels.csv").write_text("file,label,xmin,ymin,xmax,ymax\n" + "".join(rows))
    header = json.dumps(
        {"image": {"dtype": "F32", "shape": [1, 1, 6, 6], "data_offsets": [0, 144]}}
    )
    contents = len(header).to_bytes(8, "little") + header.encode() + bytes(144)
    (folder / "image.safetensors").write_bytes(contents)


def lines(overdub: Path, root: Path) -> set[str]:
    found = {f"feature {name}" for name in features(root / "crates/cli")}
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), root / "crates/overdub/tests/stored/1")
        # An empty folder of libraries makes `devices` list CUDA on any machine.
        variables = os.environ | {"OVERDUB_CACHE_DIR": folder, "OVERDUB_CUDA_PATH": folder}

        def run(line: str) -> str:
            arguments = [str(overdub), *line.split()]
            done = subprocess.run(
                arguments, cwd=folder, env=variables, capture_output=True, text=True
            )
            assert done.returncode == 0, f"overdub {line}: {done.stderr}"
            return done.stdout

        for name in re.findall(r"^  ([a-z]+) ", run("-h"), re.MULTILINE):
            text = run(f"{name} -h") if name != "help" else "Usage: overdub help\n"
            found.update(re.findall(r"^Usage: (.*)", text, re.MULTILINE))
            for flag in re.findall(r"^ +((?:-\w, )?--[\w-]+(?: <\S+>)?)", text, re.MULTILINE):
                found.add(f"overdub {name} {flag}")
        for line in RUNS:
            printed = json.loads(run(f"{line} --json"))
            found |= {f"overdub {line.split()[0]} --json: {key}" for key in keys(printed)}
    return found
