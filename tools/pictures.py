"""Writes one picture in each format for crates/vision/tests/pictures.rs.

Run it from the repository's root, with `pillow` and `pillow-heif` installed.
"""

from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

FOLDER = Path("crates/vision/tests/fixtures/squares")
COLOURS = [[(200, 30, 30), (30, 200, 30), (30, 30, 200)], [(0, 0, 0), (128,) * 3, (255,) * 3]]

pillow_heif.register_heif_opener()
FOLDER.mkdir(exist_ok=True)
pixels = np.array(COLOURS, np.uint8).repeat(22, 0).repeat(22, 1)
squares = Image.fromarray(pixels)

# The same, as a camera held on its side stores it.
sideways, exif = squares.transpose(Image.Transpose.ROTATE_90), Image.Exif()
exif[ExifTags.Base.Orientation] = 6
# The same, with a transparent black square for the white one.
clear = squares.convert("RGBA")
clear.paste((0, 0, 0, 0), (44, 22, 66, 44))

squares.quantize().save(FOLDER / "palette.bmp")
squares.save(FOLDER / "animated.gif", append_images=[squares.rotate(180)])
squares.save(FOLDER / "lossy.webp", quality=95)
squares.convert("CMYK").save(FOLDER / "cmyk.tif", compression="tiff_lzw")
squares.save(FOLDER / "big.tif", big_tiff=True)
sideways.save(FOLDER / "sideways.tif", compression="tiff_adobe_deflate", exif=exif)
sideways.save(FOLDER / "sideways.webp", lossless=True, exif=exif)
# Pillow drops one `Exif` header, so this keeps the other, as many writers do.
sideways.save(FOLDER / "exif-header.webp", lossless=True, exif=b"Exif\0\0" + exif.tobytes())
clear.save(FOLDER / "clear.webp", lossless=True, exact=True)

sideways.save(FOLDER / "sideways.heic", quality=90, exif=exif.tobytes())
clear.save(FOLDER / "clear.heic", quality=90)
# Its colours are already multiplied by its alpha, so over white this is the red square.
clear.paste((170, 0, 0, 225), (0, 0, 22, 22))
pillow_heif.from_bytes("RGBa", clear.size, clear.tobytes()).save(
    FOLDER / "premultiplied.heic", quality=90
)
deep = (pixels.astype(np.uint16) * 257).tobytes()
pillow_heif.from_bytes("RGB;16", squares.size, deep).save(FOLDER / "10-bit.heic", quality=90)
# Pillow writes no premultiplied TIFF, so this changes the value of the ExtraSamples tag.
path, tag = FOLDER / "premultiplied.tif", b"\x52\x01\x03\0\x01\0\0\0"
clear.save(path, compression="packbits")
path.write_bytes(path.read_bytes().replace(tag + b"\x02", tag + b"\x01"))
