"""The progress bar of `analyze`, which is displayed only in a terminal or a notebook."""

from collections.abc import Sequence
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from streamer.batch.inputs import FileTask
from streamer.errors import InputError
from streamer.events import FrameEvent
from streamer.pipeline.output import PipelineOutput
from streamer.sources.video import VideoFile

_UPDATE_INTERVAL_FRAMES = 15


def create_progress_bar(*, is_enabled: bool) -> Progress:
    console = Console(stderr=True)
    name_column = TextColumn("{task.description}", markup=False, table_column=Column(width=32, no_wrap=True))
    return Progress(
        name_column,
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=600,
        disable=not (is_enabled and (console.is_terminal or console.is_jupyter)),
    )


class FileProgress:
    """Measures progress in bytes. Within a video, it interpolates by presentation timestamp."""

    def __init__(self, bar: Progress, tasks: Sequence[FileTask]) -> None:
        self._bar, self._tasks_by_name = bar, {task.name: task for task in tasks}
        self._bar_task_id = bar.add_task("Starting", total=sum(task.size_bytes for task in tasks))
        self._completed_file_count = self._completed_bytes = 0
        self._duration_s = 0.0

    def observe_output(self, output: PipelineOutput) -> None:
        event, task = output.event, self._tasks_by_name[output.event.source]
        if output.is_final:
            self._completed_file_count += 1
            self._completed_bytes += task.size_bytes
            self._bar.update(self._bar_task_id, completed=self._completed_bytes)
        elif isinstance(event, FrameEvent) and not self._bar.disable:
            if event.frame_index == 0:
                self._duration_s = 0 if event.pts_s is None else _read_duration_s(task)
                description = f"{self._completed_file_count + 1}/{len(self._tasks_by_name)} {event.source}"
                self._bar.update(self._bar_task_id, description=description)
            if self._duration_s and event.pts_s and event.frame_index % _UPDATE_INTERVAL_FRAMES == 0:
                fraction = min(max(event.pts_s / self._duration_s, 0), 1)
                self._bar.update(self._bar_task_id, completed=self._completed_bytes + fraction * task.size_bytes)


def _read_duration_s(task: FileTask) -> float:
    """Return 0 if the video's duration is unknown."""
    with suppress(InputError), VideoFile(task.path).open_container() as container:
        return (container.duration or 0) / 1e6
    return 0
