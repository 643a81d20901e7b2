"""The version, models, settings and input file that produced a source's findings.

Both structs are stored as JSON, so their field names must not change.
"""

import hashlib
import os
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Literal
from urllib.parse import unquote_to_bytes

import msgspec

from streamer.config import SurveyConfig
from streamer.detection.models import ModelRepository, OperatingPoint
from streamer.errors import ConfigError, InputError
from streamer.files import compute_sha256


class InputFile(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    """Relative to the directory that was passed to `analyze`."""
    is_photo: bool
    size_bytes: int | None = None
    modified_ns: int | None = None
    sha256: str | None = None
    """None if the file could not be read."""
    sidecar_sha256: str | None = None
    """None if there is no sidecar, or if `sidecar_error` is set."""
    sidecar_error: str | msgspec.UnsetType = msgspec.UNSET
    """Why the sidecar could not be read. Otherwise it is unset, and omitted from the JSON."""
    input_id: str = ""
    """Equal for all files with the same media content, and for truncated copies of them."""
    content_sha256: str | None = None
    """The hash of the media content, without metadata. None if it cannot be read, and in a format 1 store."""
    head_sha256: str | None = None
    """The hash of a video's first bytes, which finds the candidates for its truncated copies."""
    uri: str | None = None
    """The absolute path as a `file:` URI, which can represent bytes that are not UTF-8. None in a format 1 store."""
    changed_ns: int | None = None
    """`st_ctime_ns`, which changes even if a program preserves the modification time."""
    command: Literal["analyze", "run"] = "analyze"
    model_directory: str | None = None
    """The `--models` that `analyze` was given for this file. None for the default models."""
    mask_name: str | None = None
    """The percent-encoded path from which the name of the mask is derived. None means `path`."""

    @property
    def local_path(self) -> Path | None:
        """`Path.from_uri` is not used, because Python 3.12 lacks it."""
        if self.uri is None:
            return None
        path = os.fsdecode(unquote_to_bytes(self.uri.removeprefix("file:")))
        return Path(path.removeprefix("///") if os.name == "nt" else path.removeprefix("//"))

    def matches_file(self, path: Path) -> bool:
        """True if `path` exists, and still has the recorded content."""
        try:
            file_stat = path.stat()
            is_unmodified = (file_stat.st_size, file_stat.st_mtime_ns) == (self.size_bytes, self.modified_ns)
            return is_unmodified or _compute_cached_sha256(path, file_stat.st_ino, file_stat.st_ctime_ns) == self.sha256
        except (OSError, InputError):
            return False


@lru_cache(4096)
def _compute_cached_sha256(path: Path, _inode: int, _changed_ns: int) -> str:
    """A copied input has another modification time, and must not be hashed again for each region that is read."""
    return compute_sha256(path)


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    version: str
    models_sha256: str
    thresholds: OperatingPoint
    survey: SurveyConfig
    backend: str | None = None
    file: InputFile | None = None
    """None for a stream, and for a file that `run` wrote to a format 1 store."""
    has_masks: bool = False
    photo_thresholds: OperatingPoint | None = None
    """The segmenter's, which apply to photos instead of `thresholds`."""

    @property
    def is_photo(self) -> bool:
        return bool(self.file and self.file.is_photo)

    @property
    def settings(self) -> tuple[str, str, SurveyConfig]:
        """What determines the result of a file, apart from the file itself."""
        return self.version, self.models_sha256, self.survey

    @classmethod
    def from_models(cls, models: ModelRepository, survey: SurveyConfig, backend: str | None = None) -> "Provenance":
        return cls(
            version=get_version(),
            models_sha256=_compute_models_sha256(models),
            thresholds=models.cpd.operating_point,
            photo_thresholds=models.segmenter.operating_point if models.segmenter else None,
            survey=survey,
            backend=backend,
        )


@cache
def get_version() -> str:
    return metadata.version("crack-streamer")


def _compute_models_sha256(models: ModelRepository) -> str:
    """Hash the manifests and the CPU ONNX files, which every model directory has."""
    digest = hashlib.sha256(msgspec.json.encode((models.cpd, models.cti)))
    if models.segmenter:
        digest.update(msgspec.json.encode(models.segmenter))
    for path in map(models.get_cpu_onnx_path, models.networks):
        try:
            digest.update(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
    return digest.hexdigest()
