"""The report's cover and format, from the config file, the details that reviewers stored, and the options.

The `[report]` section is saved in the output directory, so that a later `export` and the dashboard need no config file.
"""

from io import BytesIO
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from streamer.config import ReportConfig, Units
from streamer.errors import ConfigError, InputError
from streamer.exports.logo import convert_logo
from streamer.files import write_atomically
from streamer.results.layout import REPORT_CONFIG_FILE
from streamer.results.snapshot import InspectionSnapshot
from streamer.store.reader import StoreReader


class ReportSettings(msgspec.Struct, frozen=True):
    config: ReportConfig = ReportConfig()
    """Its `logo` is None."""
    logo_png: bytes | None = None

    @classmethod
    def from_config(cls, config: ReportConfig) -> "ReportSettings":
        """Read the logo. Raises `ConfigError`."""
        if config.logo is None:
            return cls(config)
        try:
            return cls(replace(config, logo=None), convert_logo(Path(config.logo)))
        except ValueError as error:
            raise ConfigError(f"report.logo: {config.logo}: {error}") from None

    @property
    def units(self) -> Units:
        return self.config.units or "mm"

    @property
    def paper(self) -> str:
        return self.config.paper or ("letter" if self.units == "in" else "a4")

    def save(self, directory: Path) -> None:
        """Settings without any value leave the saved ones in place."""
        if self != ReportSettings():
            with write_atomically(directory / REPORT_CONFIG_FILE) as path:
                path.write_bytes(msgspec.json.encode(self))


def load_report_settings(
    snapshot: InspectionSnapshot, reader: StoreReader, units: Units | None = None
) -> ReportSettings:
    """`units` overrides the stored details, which override the saved config."""
    settings = read_saved_settings(reader.path.parent)
    values = asdict(snapshot.details) | ({"units": units} if units else {})
    config = replace(settings.config, **{key: values[key] for key in ReportConfig.__struct_fields__ if values.get(key)})
    if logo := reader.read_logo():
        try:
            return ReportSettings(config, convert_logo(BytesIO(logo)))
        except ValueError as error:
            raise InputError(f"{reader.path}: the stored logo: {error}; replace it in the dashboard") from None
    return replace(settings, config=config)


def read_saved_settings(directory: Path) -> ReportSettings:
    path = directory / REPORT_CONFIG_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=ReportSettings)
    except FileNotFoundError:
        return ReportSettings()
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} ({error}); delete it, and pass --config again") from None
