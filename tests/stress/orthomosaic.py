"""Generates an orthomosaic with known cracks, and measures the time, memory and accuracy of `analyze --masks` on it.

python -m tests.stress.orthomosaic DIRECTORY [--side-px 45000] [--crack-count 1000]

The file is an RGB BigTIFF with JPEG tiles and data in every pixel. One crack runs from corner to corner.
"""

import argparse
import os
import subprocess
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks
from tests.inspection.inspector_harness import generate_surface
from tests.support.commands import COMMAND
from tests.support.geotiffs import UTM_TAGS
from tests.support.input_files import read_cracks_csv

TILE_PX, MARGIN_PX = 512, 32
CRACK_EXTENT_PX, CRACK_WIDTH_PX = 1000, 6


def generate_cracks(side_px, crack_count):
    """Return the diagonal crack, and then short cracks that touch no other."""
    rng, corner = np.random.default_rng(0), complex(side_px, side_px)
    waypoints = np.linspace(200 + 200j, corner - (200 + 200j), side_px // CRACK_EXTENT_PX)
    parts = [
        GroundTruthCrack.from_endpoints(rng, *waypoints[index : index + 2], 1) for index in range(len(waypoints) - 1)
    ]
    cracks = [GroundTruthCrack(np.concatenate([waypoints[:1], *(part.points[1:] for part in parts)]), CRACK_WIDTH_PX)]
    offsets_px = np.arange(0.6, side_px / CRACK_EXTENT_PX - 0.6, 1.2) * CRACK_EXTENT_PX
    centres = [complex(x, y) for x in offsets_px for y in offsets_px if abs(x - y) > 1.5 * CRACK_EXTENT_PX]
    for centre in rng.permutation(centres)[:crack_count]:
        radius = CRACK_EXTENT_PX / 2 * np.exp(1j * rng.uniform(0, np.pi))
        cracks.append(GroundTruthCrack.from_endpoints(rng, centre - radius, centre + radius, CRACK_WIDTH_PX))
    return cracks


def encode_tiles(side_px, cracks):
    quadrant = generate_surface((TILE_PX // 2, TILE_PX // 2))
    surface = np.pad(quadrant, (MARGIN_PX, TILE_PX // 2 + MARGIN_PX), "symmetric")  # It repeats without a seam.
    cracks_by_tile = defaultdict(list)
    for crack in cracks:
        indices_by_tile = defaultdict(list)
        for index, point in enumerate(crack.points):
            for corner in point + MARGIN_PX * np.array([-1 - 1j, -1 + 1j, 1 - 1j, 1 + 1j]):
                indices_by_tile[corner.real // TILE_PX * TILE_PX, corner.imag // TILE_PX * TILE_PX].append(index)
        for (x, y), indices in indices_by_tile.items():
            points = crack.points[max(indices[0] - 1, 0) : indices[-1] + 2] - complex(x - MARGIN_PX, y - MARGIN_PX)
            cracks_by_tile[x, y].append(replace(crack, points=points))

    def encode_tile(tile_cracks):
        luma = draw_cracks(surface, tile_cracks)[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]
        return imagecodecs.jpeg8_encode(np.dstack([luma, luma - luma // 16, luma - luma // 8]), 90)

    plain_tile = encode_tile([])
    for y in range(0, side_px, TILE_PX):
        for x in range(0, side_px, TILE_PX):
            yield encode_tile(cracks_by_tile[x, y]) if cracks_by_tile[x, y] else plain_tile


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--side-px", type=int, default=45_000)
    parser.add_argument("--crack-count", type=int, default=1000)
    arguments = parser.parse_args()
    side_px, cracks = arguments.side_px, generate_cracks(arguments.side_px, arguments.crack_count)
    path = arguments.directory / f"orthomosaic-{side_px}-{arguments.crack_count}.tif"
    if not path.exists():
        options = {"tile": (TILE_PX, TILE_PX), "compression": "jpeg", "bigtiff": True, "extratags": UTM_TAGS}
        tifffile.imwrite(path, encode_tiles(side_px, cracks), shape=(side_px, side_px, 3), dtype="uint8", **options)
    output_directory, started_s = path.with_suffix(""), time.monotonic()
    process = subprocess.Popen([*COMMAND, "analyze", path, "--out", output_directory, "--masks"])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{side_px**2 / 1e9:.2f} gigapixels in {time.monotonic() - started_s:.0f} s")
    print(f"CPU time {usage.ru_utime + usage.ru_stime:.0f} s, peak RSS {usage.ru_maxrss * 1024 / 1e6:.0f} MB")
    lengths_mm = [float(row["length_mm"]) for row in read_cracks_csv(output_directory)]
    for label, lengths in (("found", lengths_mm), ("expected", [crack.length_px for crack in cracks])):
        print(f"{label:9}{len(lengths)} cracks, longest {max(lengths) / 1000:.1f} m, total {sum(lengths) / 1000:.1f} m")


if __name__ == "__main__":
    main()
