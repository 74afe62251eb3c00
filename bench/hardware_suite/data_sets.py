"""Made-up photos for `overdub train`."""

import struct
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from random import Random

BOX_COLUMNS = "file,label,xmin,ymin,xmax,ymax"
# The commonest size in ImageNet.
WIDTH, HEIGHT = 500, 375
TEXTURE_SIDE = 1024
CLASSES = 4


def write_bmp(path: Path, width: int, height: int, pixels: bytes) -> None:
    """Writes rows of blue, green and red from the top. The width must be a multiple of 4."""
    size = 54 + len(pixels)
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", size, 54, 40, width, -height, 1, 24)
    path.write_bytes(header + pixels)


def write_squares(folder: Path) -> None:
    """Small pictures, each with a red or a blue square, and a table of their boxes."""
    folder.mkdir(parents=True)
    lines, size = [BOX_COLUMNS], 96
    for number in range(64):
        left, top, side = number * 7 % 50, number * 11 % 50, 20 + number % 23
        label, colour = [("red", (20, 20, 220)), ("blue", (220, 20, 20))][number % 2]
        pixels = b"".join(
            bytes(colour if 0 <= x - left < side and 0 <= y - top < side else (x, 100 + y, y))
            for y in range(size)
            for x in range(size)
        )
        write_bmp(folder / f"{number}.bmp", size, size, pixels)
        lines.append(f"{number}.bmp,{label},{left},{top},{left + side},{top + side}")
    (folder / "boxes.csv").write_text("\n".join(lines))


def texture(random: Random) -> list[bytes]:
    """Rows of smooth colours with some grain, which a JPEG compresses about as it does a photo."""

    def random_walk() -> list[int]:
        return list(accumulate(random.randint(-4, 4) for _ in range(TEXTURE_SIDE)))

    across = [
        level for levels in zip(*(random_walk() for _ in "rgb"), strict=True) for level in levels
    ]
    return [
        bytes(
            abs((level + down + grain % 16) % 510 - 255)
            for level, grain in zip(across, random.randbytes(len(across)), strict=True)
        )
        for down in random_walk()
    ]


def write_photo(stem: Path, pixels: bytes) -> Path:
    """Writes a JPEG, or a BMP if Pillow isn't installed."""
    if not find_spec("PIL"):
        write_bmp(stem.with_suffix(".bmp"), WIDTH, HEIGHT, pixels)
        return stem.with_suffix(".bmp")
    from PIL import Image

    Image.frombytes("RGB", (WIDTH, HEIGHT), pixels).save(stem.with_suffix(".jpg"), quality=90)
    return stem.with_suffix(".jpg")


def write_photos(folder: Path, count: int, has_boxes: bool) -> None:
    """Crops of one texture with random labels: `count` to train on, and a few to validate on."""
    random = Random(0)
    rows = texture(random)
    corners = [(x, y) for x in range(TEXTURE_SIDE - WIDTH) for y in range(TEXTURE_SIDE - HEIGHT)]
    splits = ["train"] * count + ["val"] * max(count // 64, CLASSES)
    lines = [BOX_COLUMNS if has_boxes else "file,label"]
    for number, (left, top) in enumerate(random.sample(corners, len(splits))):
        (folder / splits[number]).mkdir(parents=True, exist_ok=True)
        pixels = b"".join(row[3 * left : 3 * (left + WIDTH)] for row in rows[top : top + HEIGHT])
        file = write_photo(folder / splits[number] / str(number), pixels).relative_to(folder)
        labelled = f"{file},class{number % CLASSES}"
        if has_boxes:
            lines += [f"{labelled},{random_box(random)}" for _ in range(random.randint(1, 12))]
        else:
            lines.append(labelled)
    (folder / "labels.csv").write_text("\n".join(lines))


def random_box(random: Random) -> str:
    width, height = random.randint(20, 200), random.randint(20, 200)
    left, top = random.randrange(WIDTH - width), random.randrange(HEIGHT - height)
    return f"{left},{top},{left + width},{top + height}"
