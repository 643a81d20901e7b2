"""`streamer.analyze`"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from streamer.api.arguments import (
    StrPath,
    build_size_filter,
    build_survey_options,
    convert_numbers,
    rename_flags_in_errors,
)
from streamer.api.array_files import save_photo, save_video
from streamer.api.results import Results
from streamer.arrays import Array
from streamer.batch.analysis import AnalysisRequest, plan_analysis
from streamer.config import Units, resolve_config, resolve_survey
from streamer.detection.selection import BackendName
from streamer.errors import ConfigError, InputError, OutputError
from streamer.events import Event
from streamer.exports.directory import ExportOptions, write_exports
from streamer.files import looks_like_url
from streamer.pipeline.monitor import OutputMonitor
from streamer.results.selection import select_findings
from streamer.store.reader import StoreReader


def analyze(
    path_or_paths: StrPath | Array | Iterable[StrPath | Array],
    *,
    out: StrPath | None = None,
    mm_per_px: float | None = None,
    range_m: float | None = None,
    focal_length_mm: float | None = None,
    field_of_view_deg: float | None = None,
    utc_offset: str | None = None,
    every_frame: bool = False,
    fps: float | None = None,
    min_length_mm: float | None = None,
    min_length_px: float | None = None,
    min_width_mm: float | None = None,
    min_width_px: float | None = None,
    min_score: float | None = None,
    masks: bool = False,
    coco: bool = False,
    yolo: bool = False,
    video: bool = False,
    pdf: bool = False,
    units: Units | None = None,
    compare_with: StrPath | None = None,
    config: StrPath | None = None,
    backend: BackendName | None = None,
    models: StrPath | None = None,
    ray: str | None = None,
    progress: bool = False,
    on_event: Callable[[Event], object] | None = None,
) -> Results:
    """Find, measure and grade the cracks in videos, photos, directories and arrays, as the `analyze` command does.

    Arrays are uint8 or uint16, and greyscale, BGR or BGRA as in OpenCV. Each is a photo, or with `fps` they are the
    frames of one video. With `out`, the report and the tables are written there, and a repeated call resumes. Without
    it, no file is kept. `progress` displays a progress bar. `on_event` is called with each new event, on another
    thread. Every other parameter is the command's option of the same name.

    An input that fails is logged and listed in `incomplete_inputs`. Raises `InputError` if no input can be analysed.
    """
    size_filter = build_size_filter(
        min_length_mm=min_length_mm,
        min_length_px=min_length_px,
        min_width_mm=min_width_mm,
        min_width_px=min_width_px,
        min_score=min_score,
    )
    survey_options = build_survey_options(
        utc_offset,
        every_frame,
        mm_per_px=mm_per_px,
        range_m=range_m,
        focal_length_mm=focal_length_mm,
        field_of_view_deg=field_of_view_deg,
    )
    if out is None:
        file_options = {"masks": masks, "coco": coco, "yolo": yolo, "video": video, "pdf": pdf, "ray": ray}
        for name, value in (file_options | {"units": units, "compare_with": compare_with}).items():
            if value:
                raise ConfigError(f"`{name}` requires `out`, the directory to write to")
    with rename_flags_in_errors(), ExitStack() as resources:
        resolved_config = resolve_config(Path(config) if config else None, backend=backend, models=models)
        resolve_survey(resolved_config, **survey_options)  # Invalid options are reported before arrays are saved.
        directory = Path(resources.enter_context(TemporaryDirectory(prefix="crack-streamer-")) if out is None else out)
        export_options = ExportOptions(video, coco, yolo, pdf, units, Path(compare_with) if compare_with else None)
        export_options.validate(directory)
        paths = _resolve_inputs(path_or_paths, convert_numbers(fps=fps).get("fps"), directory)
        request = AnalysisRequest(paths, directory, resolved_config, survey_options, masks, ray, progress)
        source_names = _run_analysis(request, on_event)
        reader = resources.enter_context(closing(StoreReader(directory)))
        snapshot = select_findings(reader.read_snapshot(), size_filter)
        if out is not None and (problems := write_exports(snapshot, reader, export_options)):
            raise OutputError("; ".join(problems))
        results = Results(snapshot, reader, input_paths=paths, is_temporary=out is None)
    if not any(status.frames_analysed for status in results.statuses if status.source in source_names):
        for item in results.incomplete_inputs:  # Some may be from earlier calls with the same `out`.
            if any(Path(item.location).absolute().is_relative_to(path.absolute()) for path in paths):
                raise InputError(f"no input could be analysed; {item.location}: {item.reason}")
    return results


def _resolve_inputs(inputs: Any, fps: float | None, output_directory: Path) -> list[Path]:
    """Return the path of each input. Arrays are saved in `output_directory` first."""
    is_single_path = isinstance(inputs, str | bytes | os.PathLike)
    if not is_single_path and not isinstance(inputs, Iterable):
        raise InputError(f"expected a path, a NumPy array or an iterable of them, not {type(inputs).__name__}")
    if fps is not None:
        if is_single_path:
            raise ConfigError("fps applies only to arrays; a video file has its own frame rate")
        return [save_video(inputs, fps, output_directory)]
    is_single_image = isinstance(inputs, np.ndarray) and inputs.ndim < 4 and inputs.dtype.kind not in "OSU"
    paths = []
    for index, item in enumerate([inputs] if is_single_path or is_single_image else inputs):
        if isinstance(item, np.ndarray):
            paths.append(save_photo(item, index, output_directory))
        elif not isinstance(item, str | bytes | os.PathLike):
            raise InputError(f"input {index} must be a path or a NumPy array, not {type(item).__name__}")
        elif looks_like_url(name := os.fsdecode(item)):
            raise ConfigError(f"input {index} is a URL, but analyze reads files; use iter_events for streams")
        elif not name:  # `Path` would read it as the current directory.
            raise InputError(f"input {index} is an empty path")
        else:
            paths.append(Path(name))
    if not paths:
        raise InputError("there are no inputs to analyse")
    return paths


def _run_analysis(request: AnalysisRequest, on_event: Callable[[Event], object] | None) -> set[str]:
    """Return the source name of each input file.

    The analysis runs on another thread, so that KeyboardInterrupt stops the pipeline in order.
    """
    monitor = OutputMonitor()
    with plan_analysis(request, monitor) as analysis, ThreadPoolExecutor(1, "analyze") as executor:
        try:
            executor.submit(
                analysis.analyse_files, [lambda output: on_event(output.event)] if on_event else []
            ).result()
        finally:
            monitor.stop_event.set()
    return analysis.source_names
