"""Finds and parses the sidecars that georeference an image: a world file, a .prj file and GDAL's .aux.xml."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException, ElementTree

from streamer.errors import InputError
from streamer.files import format_path, require_readable_file
from streamer.sources.telemetry.raster_georeference import AffineTransform, GeoreferenceError

_MAX_SIDECAR_BYTES = 10_000_000


@dataclass(frozen=True)
class GeoreferenceSidecars:
    """Each path is None if there is no such file. The methods raise `GeoreferenceError`."""

    world_path: Path | None
    prj_path: Path | None
    aux_path: Path | None

    @classmethod
    def find(cls, image_path: Path) -> "GeoreferenceSidecars":
        """The world file of `a.tif` is `a.tfw`, `a.tifw` or `a.wld`."""

        def find_file(stem: str, *suffixes: str) -> Path | None:
            spellings = (spelling for suffix in suffixes for spelling in (suffix.lower(), suffix.upper()))
            return next(filter(os.path.lexists, (image_path.parent / (stem + suffix) for suffix in spellings)), None)

        suffix = image_path.suffix
        world_suffixes = (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w") if suffix else ()
        return cls(
            find_file(image_path.stem, *world_suffixes, ".wld"),
            find_file(image_path.stem, ".prj"),
            find_file(image_path.name, ".aux.xml"),
        )

    def compute_sha256(self) -> str | None:
        """Hash the concatenated files, or return None if there are none."""
        # A GIS writes an .aux.xml with only statistics beside an image that it displays.
        aux_path = self.aux_path if any(self.read_aux_values()) else None
        contents = [_read_sidecar(path) for path in (self.world_path, self.prj_path, aux_path) if path]
        return hashlib.sha256(b"".join(contents)).hexdigest() if contents else None

    def read_world_transform(self) -> AffineTransform | None:
        """A world file lists its matrix by columns, and its origin is the centre of the first pixel."""
        if not self.world_path:
            return None
        text = _read_sidecar(self.world_path).decode("utf-8-sig", "replace").replace(",", ".")
        a, d, b, e, c, f = _parse_coefficients(text.split()[:6], self.world_path)
        return a, b, c - (a + b) / 2, d, e, f - (d + e) / 2

    def read_prj_crs(self) -> str | None:
        return _read_sidecar(self.prj_path).decode("utf-8-sig", "replace").strip() if self.prj_path else None

    def read_aux_values(self) -> tuple[AffineTransform | None, str | None]:
        """Return the transform and the coordinate system. The file may hold only statistics."""
        if not self.aux_path:
            return None, None
        try:
            root = ElementTree.fromstring(_read_sidecar(self.aux_path))
        except (ParseError, DefusedXmlException, LookupError, ValueError):
            raise GeoreferenceError(f"{format_path(self.aux_path)} is not valid XML") from None
        # ArcGIS writes the coordinate system in a metadata domain of its own.
        crs = (root.findtext("SRS") or root.findtext(".//SpatialReference/WKT") or "").strip() or None
        if not (text := root.findtext("GeoTransform")):
            return None, crs
        c, a, b, f, d, e = _parse_coefficients(text.split(","), self.aux_path)
        return (a, b, c, d, e, f), crs


def _read_sidecar(path: Path) -> bytes:
    try:
        require_readable_file(path)
        with path.open("rb") as file:
            return file.read(_MAX_SIDECAR_BYTES)
    except (InputError, OSError) as error:
        raise GeoreferenceError(str(error)) from None


def _parse_coefficients(items: list[str], path: Path) -> AffineTransform:
    try:
        first, second, third, fourth, fifth, sixth = map(float, items)
    except ValueError:
        raise GeoreferenceError(f"{format_path(path)} does not hold a transform of six numbers") from None
    return first, second, third, fourth, fifth, sixth
