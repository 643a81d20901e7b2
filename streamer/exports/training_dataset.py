"""Writes the reviewed findings as a data set for `train`. Rejected findings are background, so they are negatives."""

from pathlib import Path

import cv2
import numpy as np

from streamer.exports.labels import iter_frame_labels
from streamer.results.layout import REVIEWED_DIRECTORY, replace_crack_images
from streamer.results.snapshot import InspectionSnapshot
from streamer.store.reader import StoreReader


def write_training_dataset(snapshot: InspectionSnapshot, reader: StoreReader, output_directory: Path) -> None:
    """Write the crop of each view. Its mask has every crack in it that was not rejected, whatever its size."""
    reviewed_findings = [finding for finding in snapshot.findings if finding.decision != "unreviewed"]
    labelled_findings = snapshot.unrejected_findings + snapshot.omitted_findings
    with replace_crack_images(output_directory / REVIEWED_DIRECTORY) as write_image:
        for frame in iter_frame_labels(snapshot, reader, labelled_findings, reviewed_findings):
            for view in frame.views:
                if view.finding.decision != "unreviewed" and (
                    jpeg := reader.read_evidence_jpeg(view.crack.evidence_id)
                ):
                    left, top, right, bottom = view.crop_box
                    mask = np.zeros((bottom - top, right - left), np.uint8)
                    for label in frame.label_crop(view):
                        cv2.fillPoly(mask, label.outline, (255,))
                    write_image(f"images/{view.crack.id}.jpg", jpeg)
                    write_image(f"masks/{view.crack.id}.png", cv2.imencode(".png", mask)[1].tobytes())
