"""Reads `types.csv`, which assigns a crack type to each image, in the forms in which spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from streamer.errors import InputError
from streamer.events import CRACK_TYPES, CrackType

_TYPES_BY_NAME: dict[str, CrackType] = {name: name for name in CRACK_TYPES}
_TYPES_BY_NAME |= {"longitudinal": "vertical", "alligator": "mesh"}
_COLUMN_NAMES = ["image", "type"]
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_listed_types(csv_path: Path) -> dict[Path, CrackType]:
    """Return the type of each image that has one. Image paths are relative to the directory of `csv_path`."""
    listed_types: dict[Path, CrackType] = {}
    for line_number, image_name, type_name in _iter_records(csv_path):
        location = f"{csv_path}, line {line_number}"
        if (crack_type := parse_crack_type(type_name)) is None:
            raise InputError(f"{location}: {type_name!r} is not one of {', '.join(_TYPES_BY_NAME)}")
        if (image_path := _find_image(csv_path.parent, image_name)) is None:
            raise InputError(f"{location}: image {image_name!r} does not exist")
        if (earlier_type := listed_types.setdefault(image_path, crack_type)) != crack_type:
            raise InputError(f"{location}: image {image_name!r} is {crack_type} here and {earlier_type} above")
    return listed_types


def parse_crack_type(name: str) -> CrackType | None:
    return _TYPES_BY_NAME.get(re.sub(r"[\s-]+", "_", name.lower()))


def _find_image(directory: Path, name: str) -> Path | None:
    """Accept Windows separators, and accents in either normalisation form, since macOS decomposes them."""
    name = name.replace("\\", "/")
    spellings = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return next((directory / spelling for spelling in spellings if (directory / spelling).is_file()), None)


def _iter_records(csv_path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield (line number, image, type) for each row below the header that has a type.

    The delimiter is the one with which a row has both column names. Other columns and earlier rows are ignored.
    """
    try:
        text = str(charset_normalizer.from_path(csv_path, threshold=100, cp_isolation=_ENCODINGS).best() or "")
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
            headers = ([cell.strip().lower() for cell in row] for row in reader)
            if not (header := next((cells for cells in headers if set(cells).issuperset(_COLUMN_NAMES)), None)):
                continue
            if any(header.count(name) > 1 for name in _COLUMN_NAMES):
                raise InputError(f"{csv_path}, line {reader.line_num}: the columns image and type must each occur once")
            for row in reader:
                cells = dict(zip(header, map(str.strip, row), strict=False))
                image_name, type_name = (cells.get(name, "") for name in _COLUMN_NAMES)
                if type_name and [image_name.lower(), type_name.lower()] != _COLUMN_NAMES:
                    yield reader.line_num, image_name, type_name
            return
    except OSError as error:
        raise InputError(f"{csv_path}: {error.strerror}") from None
    except csv.Error as error:
        raise InputError(f"{csv_path}: not a valid CSV file: {error}") from None
    raise InputError(f"{csv_path}: no header has the columns image and type; add one, and save the file as CSV")
