"""Small data sets of coloured shapes, which lie off the centre of 200×100 photos."""

import json
import random
import struct
from pathlib import Path

from PIL import Image, ImageDraw

# COCO's ids needn't be in a row.
CLASSES = {"red disc": 0, "green square": 7, "blue <bar>": 90}


def blank(dice: random.Random) -> Image.Image:
    return Image.new("RGB", (200, 100), tuple(dice.randrange(150, 250) for _ in range(3)))


def draw(photo: Image.Image, name: str, left: int, dice: random.Random) -> list[int]:
    """Returns its box as COCO has it."""
    width, height = dice.randrange(30, 50), dice.randrange(30, 50)
    x, y, pen = left + dice.randrange(15), dice.randrange(100 - height), ImageDraw.Draw(photo)
    shape = pen.ellipse if "disc" in name else pen.rectangle
    shape([x, y, x + width - 1, y + height - 1], fill=name.split()[0])
    return [x, y, width, height]


def write_classes(folder: Path) -> Path:
    dice = random.Random(0)
    for name in CLASSES:
        (folder / name).mkdir(parents=True)
        for number in range(24):
            photo = blank(dice)
            draw(photo, name, dice.choice([45, 100]), dice)
            photo.save(folder / name / f"{number}.jpg")
    return folder


def write_boxes(folder: Path) -> Path:
    """Some photos are empty, and some of the test split's boxes are crowds."""
    dice = random.Random(0)
    for split, count in [("train", 80), ("test", 30)]:
        (folder / split).mkdir(parents=True)
        images, annotations = [], list[dict[str, object]]()
        for number in range(count):
            photo = blank(dice)
            for left in dice.sample([0, 67, 134], dice.randrange(4)):
                name = dice.choice(list(CLASSES))
                box = draw(photo, name, left, dice)
                is_crowd = split == "test" and dice.random() < 0.1
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": CLASSES[name]}
                annotations.append(
                    {**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": int(is_crowd)}
                )
            photo.save(folder / split / f"{number}.jpg")
            images.append({"id": number, "file_name": f"{number}.jpg", "width": 200, "height": 100})
        categories = [{"id": key, "name": name} for name, key in CLASSES.items()]
        labels = {
            "info": {},
            "images": images,
            "annotations": annotations,
            "categories": categories,
        }
        (folder / split / "labels.json").write_text(json.dumps(labels))
    return folder


def write_idx(folder: Path) -> Path:
    dice, labels, pixels = random.Random(0), bytes([0, 1, 2] * 100), b""
    for label in labels:
        photo = blank(dice)
        draw(photo, list(CLASSES)[label], 50, dice)
        pixels += photo.convert("L").resize((20, 12)).tobytes()
    folder.mkdir()
    (folder / "images-idx3-ubyte").write_bytes(
        struct.pack(">4I", 0x803, len(labels), 12, 20) + pixels
    )
    (folder / "labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, len(labels)) + labels)
    return folder
