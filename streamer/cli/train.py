"""`crack-streamer train`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from streamer.cli.options import TRAINING_MODULES, DataArgument, require_extra


def run_training(
    data: DataArgument,
    output_directory: Annotated[
        Path,
        typer.Option("--out", metavar="DIR", help="Output directory. An interrupted run resumes from its checkpoints."),
    ],
    step_count: Annotated[
        int,
        typer.Option(
            "--steps", min=1, help="Number of training steps for the crack detector (CPD), each on 16 generated images."
        ),
    ] = 60_000,
    segmenter_step_count: Annotated[
        int | None,
        typer.Option(
            "--segmenter-steps",
            min=0,
            show_default="15% of --steps, or 0 if that is too few",
            help="Number of segmenter training steps, each on 8 generated images. With 0, no segmenter is trained.",
        ),
    ] = None,
    fine_tune: Annotated[
        bool,
        typer.Option(
            "--fine-tune",
            help="Start from the shipped crack detector and segmenter, and keep the shipped crack type classifier.",
        ),
    ] = False,
    input_kind: Annotated[
        Literal["homomorphic", "gray", "mlp", "otsu"],
        typer.Option(
            "--input",
            help="Preprocessing for the crack detector and the segmenter. homomorphic evens out the lighting, and mlp"
            " is the multi-layered preprocessing that docs/papers.md describes.",
        ),
    ] = "homomorphic",
    seed: Annotated[int, typer.Option(min=0, help="Random seed.")] = 0,
) -> None:
    """Train models on labelled images, for use with --models.

    The models are the crack detector (CPD), the crack type classifier (CTI) and the segmenter. The segmenter is a
    slower, more accurate network that searches photos and verifies the cracks in video.
    """
    require_extra("train", *TRAINING_MODULES)
    from streamer.detection.models import ModelRepository
    from streamer.training.train import select_segmenter_step_count, train_models

    pretrained = ModelRepository.load() if fine_tune else None
    train_models(
        data,
        output_directory,
        step_count=step_count,
        segmenter_step_count=select_segmenter_step_count(segmenter_step_count, step_count, fine_tune=fine_tune),
        pretrained=pretrained,
        input_kind=input_kind,
        seed=seed,
    )
