"""Writes a CMYK and a YCCK JPEG, each beside a PNG of the colours that libjpeg gives it.

Run it from the repository's root, with Pillow installed.
"""

import io
from pathlib import Path

from PIL import Image

FIXTURES = Path("crates/vision/tests/fixtures")

if __name__ == "__main__":
    inks = [value for y in range(16) for x in range(16) for value in (16 * x, 16 * y, 90, 4 * x)]
    file = io.BytesIO()
    Image.frombytes("CMYK", (16, 16), bytes(inks)).save(file, "JPEG", quality=95)
    jpeg = bytearray(file.getvalue())
    # One byte of Adobe's segment says which of the two the four components are.
    for name, transform in [("cmyk", 0), ("ycck", 2)]:
        jpeg[jpeg.index(b"Adobe") + 11] = transform
        (FIXTURES / f"{name}.jpg").write_bytes(jpeg)
        Image.open(FIXTURES / f"{name}.jpg").convert("RGB").save(FIXTURES / f"{name}.png")
