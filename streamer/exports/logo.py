"""Validates a logo, and converts it for the report's cover."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageOps

_FORMATS = ("PNG", "JPEG", "WebP", "GIF", "BMP", "TIFF")
_MAX_MEGAPIXELS, _MAX_SIZE_WH = 50, (900, 400)


def convert_logo(file: Path | BytesIO, formats: Sequence[str] = _FORMATS) -> bytes:
    """Return an upright PNG of a bounded size, without metadata. Raises `ValueError`."""
    try:
        with Image.open(file, formats=[name.upper() for name in formats]) as image:
            if image.width * image.height > _MAX_MEGAPIXELS * 1e6:
                raise Image.DecompressionBombError
            logo = ImageOps.exif_transpose(image).convert("RGBA")
    except Image.DecompressionBombError:
        raise ValueError(f"larger than the limit of {_MAX_MEGAPIXELS} megapixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        format_names = f"{', '.join(formats[:-1])} or {formats[-1]}"
        raise ValueError(getattr(error, "strerror", None) or f"not a valid {format_names} file") from None
    logo.thumbnail(_MAX_SIZE_WH)
    logo.info.clear()
    logo.save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()
