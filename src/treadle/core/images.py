"""Images, which travel as data URLs. Equal images have equal URLs, whoever spelled them."""

import base64
import io
from functools import lru_cache
from typing import TYPE_CHECKING

from treadle.core.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

LIMIT_MB = 24
MAX_PIXELS = 32_000_000
FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP")


def data_url(data: bytes) -> str:
    """An image file's URL. Raises `RequestError` unless it is whole and within the limits.

    Engines disagree on transparency, depth and a photo's orientation, so all are settled here.
    """
    from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

    if len(data) > LIMIT_MB << 20:
        raise RequestError(f"the image is larger than the limit of {LIMIT_MB} MiB")
    too_large = RequestError(f"the image has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image.load()
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        kind = "JPEG" if image.format == "MPO" else str(image.format)  # As phones write one.
        if upright and image.mode == "RGB" and not image.has_transparency_data:
            return join_url(f"image/{kind.lower()}", data)
        drawn = ImageOps.exif_transpose(image)
        if drawn.mode == "I;16":  # Converting clips it, which leaves all but black white.
            drawn = drawn.point(lambda level: level / 257)
        drawn = drawn.convert("RGBA")
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise RequestError(f"it is not an image in one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise RequestError(f"the image is damaged: {error}") from None
    flat, file = Image.new("RGB", drawn.size, "white"), io.BytesIO()
    flat.paste(drawn, mask=drawn)
    kind = kind if kind == "JPEG" else "PNG"  # As a PNG, a photo is several times its size.
    flat.save(file, kind, quality=95)
    if file.tell() > LIMIT_MB << 20:  # Else it would be refused only when it is sent again.
        raise RequestError(f"in RGB, the image is larger than the limit of {LIMIT_MB} MiB")
    return join_url(f"image/{kind.lower()}", file.getvalue())


@lru_cache(64)  # A client sends its images again with every turn.
def read_url(url: str) -> str:
    """A client's URL as treadle keeps it. Nothing is ever fetched on a client's word."""
    head, comma, _ = url[:200].strip().lower().partition(",")
    if not (comma and head.startswith("data:") and head.endswith(";base64")):
        raise RequestError(f"an image must be a base64 data URL, not {url!r:.40}")
    try:
        return data_url(image_bytes(url))
    except ValueError as error:
        raise RequestError(f"the image is not valid base64: {error}") from None


def join_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def media_type(url: str) -> str:
    return url[len("data:") : url.index(";")]


def image_bytes(url: str) -> bytes:
    return base64.b64decode(url.partition(",")[2])


def open_image(url: str) -> "Image":
    from PIL import Image

    return Image.open(io.BytesIO(image_bytes(url)), formats=FORMATS)
