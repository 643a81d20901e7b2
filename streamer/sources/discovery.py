"""Resolves configured sources and command-line paths and URLs to named sources and input files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path

from streamer.config import SourceConfig, insert_password
from streamer.errors import ConfigError, InputError
from streamer.files import format_path, looks_like_url, reject_url
from streamer.sources.decoder_options import DecoderOptions
from streamer.sources.formats import SKIP_REASONS_BY_SUFFIX, SkippedFile, Unsupported, classify_file
from streamer.sources.naming import derive_file_names, derive_stream_name, make_unique_slugs
from streamer.sources.photo import PhotoFile
from streamer.sources.source import Source
from streamer.sources.stream import LiveStream
from streamer.sources.video import VideoFile

_MAX_LISTED_PROBLEMS = 3
_IGNORED_DIRECTORY_NAMES = frozenset(
    {"$recycle.bin", "@eadir", "__macosx", "lost.dir", "system volume information", "thm", "thmbnl", "thumbnails"}
)
"""Directories in which cameras, operating systems and network drives keep thumbnails and deleted files."""


def create_named_sources(source_configs: Sequence[SourceConfig], targets: Iterable[str]) -> dict[str, Source]:
    """Return the sources by unique name. The names of `targets`, which are URLs or paths, ignore their order."""
    configured_names = make_unique_slugs(source_config.name for source_config in source_configs)
    sources = dict(zip(configured_names, map(_create_configured_source, source_configs), strict=True))
    target_sources = [(target, _create_source(insert_password(target))) for target in targets]
    file_names = derive_file_names([Path(target) for target, source in target_sources if not source.live])
    names = [
        derive_stream_name(target) if source.live else file_names[Path(target)] for target, source in target_sources
    ]
    slugs = make_unique_slugs(names, reserved=sources)
    return sources | {slug: source for slug, (_, source) in zip(slugs, target_sources, strict=True)}


def require_readable_source(sources: Iterable[Source]) -> None:
    """Raise `InputError` unless at least one source is live or readable. A file that will be skipped is readable.

    This reports a mistyped path immediately, before models are loaded and subscribers are awaited.
    """
    problems = []
    for source in sources:
        try:
            if isinstance(source, PhotoFile | VideoFile | SkippedFile):
                source.require_readable()
            return
        except InputError as error:
            problems.append(str(error))
    if (omitted_count := len(problems) - _MAX_LISTED_PROBLEMS) > 0:
        problems[_MAX_LISTED_PROBLEMS:] = [f"and {omitted_count} more"]
    if problems:
        raise InputError("; ".join(problems))


def apply_decoder_options(source: Source, options: DecoderOptions) -> Source:
    """Return a copy of `source` that decodes with `options`, or `source` itself if it has no video."""
    if isinstance(source, VideoFile):
        return VideoFile(source.path, options)
    if isinstance(source, LiveStream):
        source = copy(source)
        source.decoder_options = options
    return source


def _create_configured_source(source_config: SourceConfig) -> Source:
    try:
        if source_config.ca_file and not Path(source_config.ca_file).is_file():
            raise ConfigError(f"ca_file {source_config.ca_file} does not exist or is not a file")
        return _create_source(
            insert_password(source_config.url, source_config.password_file, source_config.password_env),
            source_config.ca_file,
        )
    except ConfigError as error:
        raise ConfigError(f"{source_config.name}: {error}") from None


def _create_source(target: str, ca_file: str | None = None) -> Source:
    if looks_like_url(target):
        return LiveStream(target, ca_file)
    return create_file_source(Path(target))


def create_file_source(path: Path) -> PhotoFile | VideoFile | SkippedFile:
    if path.suffix.lower() in SKIP_REASONS_BY_SUFFIX:
        return SkippedFile(path)
    return PhotoFile(path) if classify_file(path) == "photo" else VideoFile(path)


class DirectoryScan:
    """Finds each video and photo under `paths` once. Subdirectories for which `should_skip` returns true are ignored.

    The result does not depend on the order of `paths`.
    """

    def __init__(self, paths: Iterable[Path], should_skip: Callable[[Path], bool] = lambda directory: False) -> None:
        self.problems: list[str] = []
        self.skipped_files: dict[Path, str] = {}
        """The path, as found, of each file that could hold imagery but is not in `files`, with the reason."""
        self._should_skip = should_skip
        files_by_real_path: dict[str, tuple[Path, Path]] = {}
        self._directory_links: list[Path] = []
        input_paths = sorted(paths, key=lambda path: (os.path.realpath(path), path))
        for input_path in input_paths:
            reject_url(input_path)
            files = list(self._find_media_files(input_path)) if input_path.is_dir() else [input_path]
            if not files:
                self.problems.append(f"{format_path(input_path)}: the directory contains no supported video or photo")
            for file in files:
                relative_path = Path(file.name) if file == input_path else file.relative_to(input_path)
                files_by_real_path.setdefault(os.path.realpath(file), (relative_path, file))
        real_inputs = {Path(os.path.realpath(path)) for path in input_paths}
        for link in self._directory_links:
            target = Path(os.path.realpath(link))
            if real_inputs.isdisjoint([target, *target.parents]):
                self.skipped_files[link] = "a symbolic link to a directory; pass it as an argument"
        self.skipped_files = {
            path: reason
            for path, reason in self.skipped_files.items()
            if os.path.realpath(path) not in files_by_real_path
        }
        self.files: dict[Path, Path] = dict(files_by_real_path.values())
        """Keyed by path relative to the input directory or, if two keys collide, to all files' common ancestor."""
        if len(self.files) < len(files_by_real_path):
            root = os.path.commonpath(list(files_by_real_path))
            self.files = {
                Path(real_path).relative_to(root): file for real_path, (_, file) in files_by_real_path.items()
            }

    def _find_media_files(self, directory: Path) -> Iterator[Path]:
        def record_error(error: OSError) -> None:
            self.problems.append(f"{format_path(Path(error.filename))}: {error.strerror}")
            self.skipped_files[Path(error.filename)] = f"a directory that cannot be read: {error.strerror}"

        for parent, subdirectories, names in os.walk(directory, onerror=record_error):
            subdirectories[:] = sorted(
                name
                for name in subdirectories
                if name[0] != "."
                and name.lower() not in _IGNORED_DIRECTORY_NAMES
                and not self._should_skip(Path(parent, name))
            )
            self._directory_links += (path for name in subdirectories if (path := Path(parent, name)).is_symlink())
            for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
                kind = classify_file(path)
                if isinstance(kind, Unsupported):
                    self.skipped_files[path] = kind.reason
                elif kind:
                    yield path
