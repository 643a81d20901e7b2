"""Settings from a TOML file and command-line options, and credentials from files or the environment.

The field names are the TOML keys. `SurveyConfig` and `GradeConfig` are also stored as JSON, so theirs must not change.
"""

import json
import math
import os
import re
import string
import tomllib
from collections import Counter
from datetime import date, datetime, tzinfo
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from urllib.parse import quote

import msgspec
import platformdirs
from msgspec.structs import replace

from streamer.errors import ConfigError
from streamer.events import CRACK_TYPES, DEFAULT_ENDPOINT, EVENT_TYPES, Region
from streamer.size_filter import SizeFilter

_NonEmptyString = Annotated[str, msgspec.Meta(min_length=1)]
Exposure = Literal["dry_air", "moist_air_or_soil", "deicing_chemicals", "seawater", "water_retaining"]
Units = Literal["mm", "in"]
_CoverText = Annotated[str, msgspec.Meta(max_length=200)]

_LENS_KEYS = ("focal_length_35mm_mm", "field_of_view_deg")

UNDETERMINED = "undetermined"
"""The grade of a crack whose width interval includes a limit."""
DEFAULT_FLUSH_TIMEOUT_S = 30.0

_DEFAULT_PASSWORD_VARIABLE = "CRACK_STREAMER_PASSWORD"
_PASSWORD_PLACEHOLDER = "{password}"
_SECRET_PADDING = string.whitespace + "\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}"
_CREDENTIALS_PREFIX = "$CREDENTIALS_DIRECTORY/"


class GradeConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    table: Literal["aashto_reinforced", "aashto_prestressed", "aci_224r", "custom"] = "aashto_reinforced"
    exposure: Exposure | None = None
    limits_mm: tuple[float, ...] = ()
    """The maximum width for each of `states` except the last."""
    states: tuple[_NonEmptyString, ...] = ()

    def __post_init__(self) -> None:
        if self.table == "aci_224r" and not self.exposure:
            raise ValueError(f"table aci_224r requires an exposure: {', '.join(get_args(Exposure))}")
        if self.table != "aci_224r" and self.exposure:
            raise ValueError('exposure is valid only with table = "aci_224r"')
        if self.table != "custom":
            if self.limits_mm or self.states:
                raise ValueError('limits_mm and states are valid only with table = "custom"')
            return
        if not self.limits_mm or not all(lower < upper for lower, upper in pairwise((0, *self.limits_mm, math.inf))):
            raise ValueError(f"limits_mm must be positive widths in increasing order, not {list(self.limits_mm)}")
        if not len(set(self.states)) == len(self.states) == len(self.limits_mm) + 1:
            raise ValueError(f"states must be {len(self.limits_mm) + 1} distinct names, one more than limits_mm")
        if reserved_states := [state for state in self.states if state.lower() in (UNDETERMINED, "cs4")]:
            raise ValueError(f"states cannot include {reserved_states[0]!r}, which is never suggested from a width")


class SurveyConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A source's scale, grade table, ignored regions and detection schedule. None means that a key is not set."""

    mm_per_px: float | None = None
    range_m: float | None = None
    """The distance from the camera to the surface."""
    focal_length_35mm_mm: float | None = None
    """The 35 mm equivalent focal length, excluding digital zoom."""
    relative_uncertainty: float | None = None
    """The uncertainty of `mm_per_px` or `range_m`, as a fraction of its value."""
    grades: GradeConfig | None = None
    ignore: tuple[Region, ...] | None = None
    every_frame: bool | None = None
    """Run the detector on every frame, instead of propagating an earlier frame's detections."""
    field_of_view_deg: float | None = None
    """The calibrated angle across the image's longer side, without zoom. It replaces the focal length."""
    utc_offset: str | None = None
    """The offset of the camera's clock from UTC, such as "+02:00"."""

    def __post_init__(self) -> None:
        for left, top, right, bottom in self.ignore or ():
            if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
                raise ValueError(
                    "each box in ignore must be [left, top, right, bottom], as fractions of the frame from 0 to 1"
                )
        for name in ("mm_per_px", "range_m", "focal_length_35mm_mm"):
            _require_positive(name, getattr(self, name))
        if self.relative_uncertainty is not None and not 0 <= self.relative_uncertainty < 1:
            raise ValueError(f"relative_uncertainty must be at least 0 and below 1, not {self.relative_uncertainty}")
        if self.field_of_view_deg is not None and not 0.01 <= self.field_of_view_deg <= 170:
            raise ValueError(f"field_of_view_deg must be from 0.01 to 170, not {self.field_of_view_deg}")
        if self.field_of_view_deg and self.focal_length_35mm_mm:
            raise ValueError("a field of view replaces the focal length; set only one")
        if self.utc_offset is not None and not re.fullmatch(r"[+-](0[0-9]|1[0-4]):[0-5][0-9]", self.utc_offset):
            raise ValueError(f"utc_offset must be from -14:00 to +14:00, such as +02:00, not {self.utc_offset!r}")
        for name in ("range_m", *_LENS_KEYS):
            if self.mm_per_px and getattr(self, name):
                raise ValueError(f"mm_per_px defines the scale and cannot be combined with {name}; set only one")

    @property
    def grade_table(self) -> GradeConfig:
        return self.grades or GradeConfig()

    @property
    def camera_timezone(self) -> tzinfo | None:
        return datetime.strptime(self.utc_offset, "%z").tzinfo if self.utc_offset else None


def _require_positive(name: str, value: float | None) -> None:
    # The bounds exclude nan, inf, and values that would underflow or overflow in a later multiplication.
    if value is not None and not 1e-6 <= value <= 1e6:
        raise ValueError(f"{name} must be a number from 0.000001 to 1000000, not {value}")


class SourceConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(max_length=80)]
    url: _NonEmptyString
    """A stream's URL, or the path of a file."""
    password_file: _NonEmptyString | None = None
    password_env: _NonEmptyString | None = None
    ca_file: _NonEmptyString | None = None
    survey: SurveyConfig = SurveyConfig()
    hardware_decoding: bool | None = None
    """None uses the top-level key."""

    def __post_init__(self) -> None:
        _require_slug(self.name)
        _require_one_origin(self, "password")


class RuleConfig(SizeFilter, frozen=True, kw_only=True):
    """An event matches if it meets every condition that is set. Each tuple lists alternatives."""

    types: tuple[str, ...] = ()
    sources: tuple[_NonEmptyString, ...] = ()
    crack_types: tuple[str, ...] = ()
    grades: tuple[_NonEmptyString, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for noun, names, valid_names in (("event", self.types, EVENT_TYPES), ("crack", self.crack_types, CRACK_TYPES)):
            if unknown_names := [name for name in names if name not in valid_names]:
                raise ValueError(f"unknown {noun} type {unknown_names[0]!r}; the types are {', '.join(valid_names)}")
        for name in self.sources:
            _require_slug(name)
        if self.has_crack_conditions and self.types and "crack" not in self.types:
            raise ValueError(f"a grade, size, score or crack type selects cracks, but types is {list(self.types)}")

    @property
    def has_crack_conditions(self) -> bool:
        return bool(self.crack_types or self.grades or self.get_minimums())


class SinkConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    url: _NonEmptyString
    name: Annotated[str, msgspec.Meta(max_length=80)] | None = None
    """Identifies the sink's cursor. The default is derived from `url`."""
    rules: tuple[RuleConfig, ...] = ()
    password_file: _NonEmptyString | None = None
    password_env: _NonEmptyString | None = None
    token_file: _NonEmptyString | None = None
    token_env: _NonEmptyString | None = None
    signing_key_file: _NonEmptyString | None = None
    signing_key_env: _NonEmptyString | None = None
    ca_file: _NonEmptyString | None = None
    cert_file: _NonEmptyString | None = None
    key_file: _NonEmptyString | None = None
    timeout_s: float = 10.0
    flush_timeout_s: float = DEFAULT_FLUSH_TIMEOUT_S

    def __post_init__(self) -> None:
        if self.name is not None:
            _require_slug(self.name)
        for secret_name in ("password", "token", "signing_key"):
            _require_one_origin(self, secret_name)
        for name in ("timeout_s", "flush_timeout_s"):
            _require_positive(name, getattr(self, name))
        if self.key_file and not self.cert_file:
            raise ValueError("key_file requires cert_file")
        if any("frame" in rule.types for rule in self.rules):
            raise ValueError("a sink sends only stored events, which excludes the type 'frame'; use `subscribe`")


def _require_slug(name: str) -> None:
    if not re.fullmatch(r"[a-z0-9_]+(-[a-z0-9_]+)*", name):
        shown_name = "" if "://" in name else f" {name!r}"  # A URL may contain a password.
        raise ValueError(f"the name{shown_name} must be groups of a-z, 0-9 and _, joined by -")


def _require_one_origin(section: msgspec.Struct, secret_name: str) -> None:
    if getattr(section, f"{secret_name}_file") and getattr(section, f"{secret_name}_env"):
        raise ValueError(f"set {secret_name}_file or {secret_name}_env, not both")


class CurveConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    secret_key: _NonEmptyString
    allowed_clients: Annotated[tuple[_NonEmptyString, ...], msgspec.Meta(min_length=1)]


class ReportConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The report's cover and format. None means that a key is not set."""

    client: _CoverText | None = None
    structure: _CoverText | None = None
    element: _CoverText | None = None
    inspector: _CoverText | None = None
    company: _CoverText | None = None
    reference: _CoverText | None = None
    inspection_date: date | None = None
    logo: _NonEmptyString | None = None
    """The path of an image file."""
    units: Units | None = None
    paper: Literal["a4", "letter"] | None = None


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    sources: tuple[SourceConfig, ...] = ()
    publish: _NonEmptyString = DEFAULT_ENDPOINT
    out: _NonEmptyString = msgspec.field(default_factory=lambda: platformdirs.user_state_dir("crack-streamer"))
    backend: Literal["auto", "cpu", "cuda"] = "auto"
    models: _NonEmptyString | None = None
    disk_budget_mb: Annotated[float, msgspec.Meta(ge=1)] | None = None
    metrics: _NonEmptyString | None = None
    token_file: _NonEmptyString | None = None
    log_format: Literal["plain", "json"] = "plain"
    curve: CurveConfig | None = None
    survey: SurveyConfig = SurveyConfig()
    sinks: tuple[SinkConfig, ...] = ()
    workers: Annotated[int, msgspec.Meta(ge=0, le=1024)] | None = None
    """The number of worker processes. 0 analyses in the daemon's own process, and None follows the CPU count."""
    hardware_decoding: bool = False
    report: ReportConfig = ReportConfig()


def resolve_survey(
    config: Config,
    source_name: str | None = None,
    *,
    mm_per_px: float | None = None,
    range_m: float | None = None,
    focal_length_mm: float | None = None,
    field_of_view_deg: float | None = None,
    utc_offset: str | None = None,
    every_frame: bool = False,
) -> SurveyConfig:
    """Return a source's effective survey. Options override the source's own survey, which overrides the global one."""
    source_survey = next((source.survey for source in config.sources if source.name == source_name), SurveyConfig())
    try:
        options = {
            "--mm-per-px": mm_per_px,
            "--range-m": range_m,
            "--focal-length-mm": focal_length_mm,
            "--field-of-view-deg": field_of_view_deg,
        }
        for option, value in options.items():
            _require_positive(option, value)
            if mm_per_px and value and option != "--mm-per-px":
                raise ValueError(f"--mm-per-px defines the scale and cannot be combined with {option}; pass only one")
        option_survey = SurveyConfig(
            mm_per_px,
            range_m,
            focal_length_mm,
            every_frame=every_frame or None,
            field_of_view_deg=field_of_view_deg,
            utc_offset=utc_offset,
        )
        return merge_surveys(config.survey, source_survey, option_survey)
    except ValueError as error:
        raise ConfigError(f"{source_name}: {error}" if source_survey != SurveyConfig() else str(error)) from None


def merge_surveys(*layers: SurveyConfig) -> SurveyConfig:
    """Later layers override earlier ones, key by key.

    `mm_per_px` and `range_m` are mutually exclusive, so the last layer that sets either selects which is used.
    So are the focal length and the field of view.
    """
    scale_index = max((index for index, layer in enumerate(layers) if layer.mm_per_px or layer.range_m), default=0)
    scale_layer = layers[scale_index]
    merged: dict[str, Any] = {}
    for index, layer in enumerate(layers):
        values = {key: value for key, value in msgspec.structs.asdict(layer).items() if value is not None}
        if not values.keys().isdisjoint(_LENS_KEYS):
            merged |= dict.fromkeys(_LENS_KEYS)
        if index < scale_index and scale_layer.mm_per_px:
            values |= dict.fromkeys(_LENS_KEYS)
        if (layer.range_m and scale_layer.mm_per_px) or (layer.mm_per_px and scale_layer.range_m):
            for key in ("mm_per_px", "range_m", "relative_uncertainty"):
                values.pop(key, None)
        merged |= values
    return SurveyConfig(**merged)


def load_config(path: Path) -> Config:
    """Read a TOML file, and resolve its relative paths against its directory."""
    try:
        # Unlike `msgspec.toml.decode`, this also accepts a date in quotes.
        config = msgspec.convert(tomllib.loads(_read_text(path)), Config)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        is_bad_escape = str(error).startswith(("Invalid hex value", "Unescaped '\\'"))
        hint = "; write a path with backslashes in single quotes" if is_bad_escape else ""
        raise ConfigError(f"{path}: {error}{hint}") from None
    name_counts = Counter(source.name for source in config.sources)
    if duplicate_names := [name for name, count in name_counts.items() if count > 1]:
        raise ConfigError(f"{path}: two sources are named {duplicate_names[0]!r}")

    def resolve_path(value: str) -> str:
        # systemd provides the credentials directory only at run time, in an environment variable.
        if value.startswith(_CREDENTIALS_PREFIX):
            return os.path.expandvars(value)
        return str(path.parent / os.path.expanduser(value))  # noqa: PTH111 - Path raises on an unknown user.

    def resolve_path_fields[T: msgspec.Struct](section: T, *keys: str) -> T:
        return replace(section, **{key: resolve_path(value) for key in keys if (value := getattr(section, key))})

    sources = []
    for source in config.sources:
        url_keys = [] if "://" in source.url else ["url"]
        sources.append(resolve_path_fields(source, "password_file", "ca_file", *url_keys))
    sink_path_keys = [key for key in SinkConfig.__struct_fields__ if key.endswith("_file")]
    sinks = tuple(resolve_path_fields(sink, *sink_path_keys) for sink in config.sinks)
    curve = config.curve and CurveConfig(
        resolve_path(config.curve.secret_key), tuple(map(resolve_path, config.curve.allowed_clients))
    )
    # A plain name that is no directory beside the config file may be that of bundled models, such as "mlp-cnn".
    is_bundled = re.fullmatch(r"[\w-]+", config.models or "") and not (path.parent / str(config.models)).exists()
    path_keys = ["out", "token_file"] if is_bundled else ["out", "token_file", "models"]
    config = replace(config, report=resolve_path_fields(config.report, "logo"))
    return replace(resolve_path_fields(config, *path_keys), sources=tuple(sources), sinks=sinks, curve=curve)


def resolve_config(path: Path | None, **options: object) -> Config:
    """Load `path`, or the defaults if it is None, and override each key whose option is not None."""
    overrides = {key: str(value) for key, value in options.items() if value is not None}
    return replace(load_config(path) if path else Config(), **overrides)


def read_secret(path: str) -> str:
    """Return the file's text without the surrounding whitespace that editors, shells and pasting add."""
    secret = _read_text(Path(path)).strip(_SECRET_PADDING)
    if not secret:
        raise ConfigError(f"{path}: the file is empty; it must contain the secret")
    if (line_count := len(secret.splitlines())) > 1:
        raise ConfigError(f"{path}: the file has {line_count} lines; it must contain only the secret, on one line")
    if character := next((character for character in secret if not character.isprintable()), None):
        raise ConfigError(f"{path}: the secret contains the non-printable character U+{ord(character):04X}")
    return secret


def insert_password(
    url: str,
    password_file: str | None = None,
    password_env: str | None = None,
    default_variable: str = _DEFAULT_PASSWORD_VARIABLE,
) -> str:
    """Replace `{password}` in `url` with the percent-encoded secret from a file or an environment variable."""
    if _PASSWORD_PLACEHOLDER not in url:
        if password_file or password_env:
            raise ConfigError(f"a URL with password_file or password_env must have {_PASSWORD_PLACEHOLDER} in it")
        return url
    variable = password_env or default_variable
    if not (password := read_secret(password_file) if password_file else os.environ.get(variable)):
        raise ConfigError(f"a URL has {_PASSWORD_PLACEHOLDER}, but {variable} is not set and there is no password_file")
    return url.replace(_PASSWORD_PLACEHOLDER, quote(password, safe=""))


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # UTF-8, or the UTF-16 that Windows PowerShell writes.
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not valid UTF-8 or UTF-16; save it as UTF-8") from None
