"""Options and exit statuses that are common to several subcommands."""

from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from streamer.errors import ConfigError
from streamer.events import DEFAULT_ENDPOINT
from streamer.size_filter import SizeFilter

EXIT_INPUT_FAILED = 1
EXIT_WRONG_USAGE = 2
EXIT_INTERRUPTED = 130

TRAINING_MODULES = ("torch", "huggingface_hub", "safetensors", "onnx", "onnxruntime", "onnxscript", "skimage")

BackendOption = Annotated[
    Literal["auto", "cpu", "cuda"] | None,
    typer.Option("--backend", help="Detection back end. The default, auto, uses a GPU if its results match the CPU's."),
]
ModelsOption = Annotated[
    Path | None,
    typer.Option(
        "--models", metavar="DIR", help="Model directory written by `train` or `reproduce`.  [default: shipped models]"
    ),
]
SourcesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="SOURCE", help="Files, or rtsp://, rtmp://, udp:// or http:// URLs.")
]
StoreDirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--out",
        metavar="DIR",
        help="Output directory for the store, the database of results."
        "  [default: ~/.local/state/crack-streamer on Linux]",
    ),
]
PublishOption = Annotated[
    str | None,
    typer.Option(
        "--publish", metavar="ENDPOINT", help=f"ZeroMQ endpoint to publish events on.  [default: {DEFAULT_ENDPOINT}]"
    ),
]
MetricsOption = Annotated[
    str | None,
    typer.Option(
        "--metrics", metavar="HOST:PORT", help="Serve /metrics and /healthz at this address, such as 127.0.0.1:9556."
    ),
]
KeyOption = Annotated[
    Path | None,
    typer.Option("--key", metavar="FILE", help="Your secret key (.key_secret), if the daemon uses CURVE encryption."),
]
DaemonKeyOption = Annotated[
    Path | None, typer.Option("--daemon-key", metavar="FILE", help="The daemon's public key (.key).")
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="TOML config file. Command-line options override it.")
]
DataArgument = Annotated[
    list[Path],
    typer.Argument(
        metavar="DATA",
        help="Data set directories. Each is a COCO or YOLO segmentation data set, or contains images/ and masks/, or"
        " crack/ and clear/, or only crack-free images. These may be inside train/, val/ and test/ subdirectories.",
    ),
]


@dataclass(frozen=True)
class SurveyOptions:
    """An option group, whose fields are the keyword arguments of `resolve_survey`."""

    mm_per_px: Annotated[
        float | None,
        typer.Option("--mm-per-px", metavar="X", help="Scale of the first frame, in millimetres of surface per pixel."),
    ] = None
    range_m: Annotated[
        float | None,
        typer.Option(
            "--range-m",
            metavar="X",
            help="Metres from the camera to the surface in the first frame. Requires a focal length.",
        ),
    ] = None
    focal_length_mm: Annotated[
        float | None,
        typer.Option(
            "--focal-length-mm",
            metavar="X",
            help="35 mm equivalent focal length, excluding digital zoom. It is ignored, with a warning, if the"
            " telemetry shows another lens.  [default: from telemetry]",
        ),
    ] = None
    field_of_view_deg: Annotated[
        float | None,
        typer.Option(
            "--field-of-view-deg",
            metavar="X",
            help="Calibrated angle across the image's longer side, from `calibrate`. Replaces the focal length.",
        ),
    ] = None
    utc_offset: Annotated[
        str | None,
        typer.Option("--utc-offset", metavar="+HH:MM", help="Offset from UTC of the camera's clock, for files."),
    ] = None
    every_frame: Annotated[
        bool,
        typer.Option(
            "--every-frame", help="Run the detector on the whole of every frame, instead of reusing earlier detections."
        ),
    ] = False


@dataclass(frozen=True)
class SizeOptions:
    """An option group, whose fields are those of `SizeFilter`."""

    min_length_mm: Annotated[float | None, typer.Option(metavar="X", help="Omit cracks shorter than X mm.")] = None
    min_length_px: Annotated[float | None, typer.Option(metavar="X", help="Omit cracks shorter than X pixels.")] = None
    min_width_mm: Annotated[
        float | None,
        typer.Option(metavar="X", help="Omit cracks whose graded width, the largest sustained width, is below X mm."),
    ] = None
    min_width_px: Annotated[
        float | None, typer.Option(metavar="X", help="Omit cracks whose graded width is below X pixels.")
    ] = None
    min_score: Annotated[
        float | None, typer.Option(metavar="X", help="Omit cracks whose detection score, from 0 to 1, is below X.")
    ] = None

    def build_filter(self) -> SizeFilter:
        try:
            return SizeFilter(**asdict(self))
        except ValueError as error:  # The message starts with the field's name.
            raise ConfigError("--" + str(error).replace("_", "-")) from None


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ConfigError(f'this command requires {module}: run pip install ".[{extra}]" in the checkout')
