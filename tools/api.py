"""Checks that nothing in api/*.txt has gone, and that nothing public is missing from them.

    cargo build && cargo doc --no-deps --all-features -p overdub
    python3 tools/api.py [--add]

--add writes the new lines. A line that has gone is never dropped: it is a broken promise.
"""

import argparse
import os
import sys
from pathlib import Path

import api_command
import api_library

ROOT = Path(__file__).parents[1]


def holds(snapshot: Path, found: set[str], adds: bool) -> bool:
    promised = set(snapshot.read_text().splitlines())
    gone, new = promised - found, found - promised
    for line in sorted(gone):
        print(f"gone: {line}")
    if adds:
        snapshot.write_text("".join(f"{line}\n" for line in sorted(promised | new)))
    else:
        for line in sorted(new):
            print(f"new, so review it and run `tools/api.py --add`: {line}")
    print(f"{snapshot.name}: {len(promised)} lines, {len(gone)} gone, {len(new)} new")
    return not gone and (adds or not new)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/api.py", description=__doc__)
    parser.add_argument("--add", action="store_true")
    adds = parser.parse_args().add
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
    found = {
        "library.txt": api_library.lines(target / "doc/overdub", ROOT / "crates/overdub"),
        "command.txt": api_command.lines(target / "debug/overdub", ROOT),
    }
    sys.exit(not all([holds(ROOT / "api" / name, own, adds) for name, own in found.items()]))


if __name__ == "__main__":
    main()
