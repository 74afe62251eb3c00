"""Times `overdub train` against PyTorch, and measures how its memory grows with the photos.

    bench/photos.py OVERDUB DATA [--tables time memory]

DATA has the folders train, validation and test, each with a folder of photos for each class. Run it
with the Python of bench/.venv, which bench/run makes.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from arena import KEEP_MEMORY, ratio

SPLITS = ["train", "validation", "test"]


def peer(data: Path, workers: int) -> None:
    """Logistic regression on the standardised features of centre crops. Imports aren't timed."""
    import timm
    import torch
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from torchvision.datasets import ImageFolder

    start = time.perf_counter()
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    crop = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    net, splits = net.to(memory_format=torch.channels_last), []
    with torch.inference_mode():
        for name in SPLITS:
            photos = ImageFolder(data / name, crop)
            batches = torch.utils.data.DataLoader(photos, batch_size=16, num_workers=workers)
            features = [net(x.contiguous(memory_format=torch.channels_last)) for x, _ in batches]
            splits.append((torch.cat(features).numpy(), photos.targets))
    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*splits[0])
    _, accuracy = (head.score(*split) for split in splits[1:])
    print(json.dumps({"accuracy": accuracy, "seconds": time.perf_counter() - start}))


def run(*command: str | Path) -> dict[str, float]:
    """What it prints, with its peak memory, and its time unless it tells that itself."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed"
    measured = {"seconds": time.perf_counter() - start, "mebibytes": usage.ru_maxrss / 1024}
    return measured | json.loads(printed)


def time_table(train: list[str | Path], data: Path, rounds: int) -> None:
    settings = [f"{name}={value}" for name, value in KEEP_MEMORY.items()]
    pytorch: list[str | Path] = ["env", *settings, sys.executable, __file__, "-", data, "--peer"]
    sides = {f"PyTorch, {workers} loader processes": [*pytorch, workers] for workers in "02"}
    sides["Ours"] = [*train, data]
    # The first round fills the caches of downloads and files.
    _, *turns = ([run(*command) for command in sides.values()] for _ in range(rounds + 1))
    ours = [turn[-1]["seconds"] for turn in turns]
    print("| Side | Test accuracy | Time | Our share of it |\n|---|--:|--:|--:|")
    for name, results in zip(sides, zip(*turns, strict=True), strict=True):
        accuracy, times = results[0]["accuracy"], [result["seconds"] for result in results]
        print(f"| {name} | {accuracy:.1%} | {median(times):.1f} s | {ratio(ours, times):.2f} |")


def repeated(data: Path, count: int, folder: Path) -> Path:
    """Links to the training photos, by class, and a table with a box for each."""
    photos = itertools.cycle(sorted((data / "train").resolve().glob("*/*")))
    rows = ["file,label,xmin,ymin,xmax,ymax"]
    for number, photo in zip(range(count), photos, strict=False):
        name = f"{photo.parent.name}/{number}{photo.suffix}"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(photo)
        rows.append(f"{name},{photo.parent.name},0.1,0.1,0.9,0.9")
    (folder / "boxes.csv").write_text("\n".join(rows))
    return folder


def memory_table(train: list[str | Path], data: Path, scratch: Path) -> None:
    few, many = (repeated(data, count, scratch / str(count)) for count in (2000, 20_000))
    print("\n| Peak memory | 2,000 photos | 20,000 photos | Ratio |\n|---|--:|--:|--:|")
    for name, options in [
        ("Classifier", ["--layout", "folders"]),
        ("`--fine-tune`", ["--layout", "folders", "--fine-tune", "--time-limit", "100s"]),
        ("Detector", ["--layout", "csv", "--time-limit", "100s"]),
    ]:
        low, high = (run(*train, photos, *options)["mebibytes"] for photos in (few, many))
        print(f"| {name} | {low:.0f} MiB | {high:.0f} MiB | {high / low:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overdub")
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", choices=["time", "memory"])
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes")
    parser.add_argument("--peer", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer is not None:
        return peer(options.data, options.peer)
    with tempfile.TemporaryDirectory() as scratch:
        train = [options.overdub, "train", "--json", "--out", Path(scratch, "model")]
        if "time" in (options.tables or ["time"]):
            time_table(train, options.data, options.rounds)
        if "memory" in (options.tables or ["memory"]):
            memory_table(train, options.data, Path(scratch))


if __name__ == "__main__":
    main()
