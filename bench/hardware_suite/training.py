"""The rows that time `overdub train`, from reading photos to saving the model."""

import shutil
from functools import partial
from pathlib import Path

from . import data_sets
from .results import Result
from .sides import Sides

EPOCHS = 4
# Compiling and choosing algorithms fall in these first epochs, which aren't timed.
WARM_UP_EPOCHS = 2


def photos(count: int, has_boxes: bool, sides: Sides) -> Path:
    """Writes the data set, unless an earlier row has."""
    folder = sides.folder / f"{count}-{'boxes' if has_boxes else 'classes'}"
    if not folder.exists():
        unfinished = folder.with_suffix(".partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        sides.call(partial(data_sets.write_photos, unfinished, count, has_boxes))
        unfinished.rename(folder)
    return folder


def photos_per_second(count: int, has_boxes: bool, options: list[str], sides: Sides) -> Result:
    """The speed over whole epochs, so that it includes loading, validating and saving."""
    data, model = photos(count, has_boxes, sides), sides.folder / "model.safetensors"
    model.unlink(missing_ok=True)
    trained_on = sides.result("info", data)["splits"]["train"]["images"]
    fixed = ["--from-scratch", "--epochs", EPOCHS, "--patience", 0, "--out", model]
    progress = sides.run("train", data, *fixed, *options).progress
    ends = [time for time, line in progress if line.startswith("epoch ")]
    seconds = (ends[-1] - ends[WARM_UP_EPOCHS - 1]) / (EPOCHS - WARM_UP_EPOCHS)
    first = ends[0] - progress[0][0]
    return Result(
        f"{trained_on / seconds:,.0f} photos/s; the first epoch ended after {first:.0f} s"
    )
