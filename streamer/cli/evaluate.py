"""`crack-streamer evaluate`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from streamer.cli.options import BackendOption, DataArgument, ModelsOption, require_extra
from streamer.errors import InputError


def evaluate_models(
    data: DataArgument,
    split: Annotated[
        Literal["train", "val", "test", "all"], typer.Option(help="Split to evaluate, in data sets that have splits.")
    ] = "test",
    condition: Annotated[
        Literal["plain", "light-spot", "blur", "stains", "h264"],
        typer.Option(help="Degradation applied to each image before detection."),
    ] = "plain",
    fast: Annotated[
        bool,
        typer.Option(
            "--fast",
            help="Evaluate only the fast crack detector (CPD), as used for video frames."
            " By default the slower segmenter also runs, as for photos.",
        ),
    ] = False,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Write a contact sheet of each data set's largest errors to DIR."),
    ] = None,
    backend: BackendOption = None,
    models: ModelsOption = None,
) -> None:
    """Evaluate the models on labelled images."""
    require_extra("train", "skimage")
    from streamer.exports.images import write_png
    from streamer.inference.factory import DetectorFactory
    from streamer.sources.naming import make_unique_slugs
    from streamer.training.datasets import SPLITS, describe_examples, find_examples
    from streamer.training.evaluation import aggregate_metrics, evaluate_detector, render_contact_sheet

    datasets = {directory: find_examples(directory, SPLITS if split == "all" else (split,)) for directory in data}
    for directory, examples in datasets.items():
        if not examples:
            raise InputError(f"{directory}: no images for --split {split}")
    segmentation_counts = []
    with DetectorFactory(models, backend or "auto").open_detector() as detector:
        slugs = make_unique_slugs(directory.resolve().name for directory in datasets)
        for (directory, examples), slug in zip(datasets.items(), slugs, strict=True):
            evaluation = evaluate_detector(detector, examples, condition, fast=fast)
            if output_directory and evaluation.worst_examples:
                contact_sheet = render_contact_sheet(detector, evaluation.worst_examples, condition, fast=fast)
                write_png(output_directory / f"{slug}.png", contact_sheet)
            _print_metrics(f"{directory}: {describe_examples(examples)}", evaluation.counts.compute_metrics())
            if evaluation.counts.centreline.label_count:
                segmentation_counts.append(evaluation.counts)
    if len(segmentation_counts) > 1:
        _print_metrics(f"The {len(segmentation_counts)} data sets with masks", aggregate_metrics(segmentation_counts))


def _print_metrics(title: str, metrics: dict[str, float]) -> None:
    print(title, *(f"  {name:22}{value:.3f}" for name, value in metrics.items()), sep="\n", flush=True)
