"""Distractors: features of a wall that resemble cracks.

Each public `draw_` function returns a gain map, by which the caller multiplies the image.
"""

import string
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from streamer.arrays import Floats, Gray
from streamer.synthetic.cracks import generate_branching_crack, rasterise_cracks
from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks
from streamer.synthetic.noise import (
    compute_unit_vector,
    generate_fractal_noise,
    generate_noise_1d,
    generate_noise_2d,
    sample_building_angle,
    sample_log_uniform,
)

type Size = tuple[int, int]


def draw_joints(rng: Generator, size_wh: Size) -> Floats:
    """Draw single or repeated straight lines, some with cross joints: joints, board marks, grooves, brickwork."""
    canvas = _create_canvas(size_wh)
    tangent, normal = _sample_building_axes(rng)
    extent_px = float(np.hypot(*size_wh))
    spacing = sample_log_uniform(rng, 12, 2 * extent_px)
    thickness = round(sample_log_uniform(rng, 1, min(14, spacing / 4)))
    brick_length = spacing * rng.uniform(1, 3) if spacing > 24 and rng.random() < 0.4 else None
    anchor = rng.uniform((0, 0), size_wh)
    jitter_px = rng.uniform(0, 1.5 if brick_length else 0.7)
    steps = np.arange(-extent_px, extent_px, 6)
    for course_index in range(-int(extent_px / spacing), int(extent_px / spacing) + 1):
        origin = anchor + normal * spacing * (course_index + rng.normal(0, 0.04))
        line = origin + np.outer(steps, tangent) + np.outer(jitter_px * generate_noise_1d(rng, len(steps), 2), normal)
        _draw_polyline(canvas, line, thickness, rng.uniform(0.5, 1))
        if brick_length:
            for position in np.arange(-extent_px + course_index % 2 * brick_length / 2, extent_px, brick_length):
                _draw_polyline(canvas, origin + tangent * position + np.outer((0, spacing), normal), thickness)
    return _apply_weathering(rng, canvas)


def draw_grooves(rng: Generator, size_wh: Size, angle: float | None = None) -> Floats:
    """Draw dense parallel lines with darker segments: a tined or broomed deck, or the imprint of narrow boards."""
    canvas = _create_canvas(size_wh)
    angle = sample_building_angle(rng) if angle is None else angle
    tangent, normal = compute_unit_vector(angle), compute_unit_vector(angle + np.pi / 2)
    extent_px, spacing = float(np.hypot(*size_wh)) / 2, sample_log_uniform(rng, 8, 45)
    thickness = round(sample_log_uniform(rng, 1, spacing / 5))
    for offset in np.arange(-extent_px, extent_px, spacing):
        centre = np.divide(size_wh, 2) + normal * (offset + spacing * rng.normal(0, 0.06))
        _draw_polyline(canvas, centre + np.outer((-extent_px, extent_px), tangent), thickness, rng.uniform(0.25, 0.6))
        for start in rng.uniform(-extent_px, extent_px, rng.integers(4)):
            _draw_polyline(
                canvas, centre + np.outer((start, start + sample_log_uniform(rng, 6, 120)), tangent), thickness + 1
            )
    return _apply_weathering(rng, canvas)


def draw_brick_courses(rng: Generator, size_wh: Size) -> Floats:
    """Draw plastered or painted brick. Each joint is as jagged as a crack, and differs only in being periodic."""
    canvas = _create_canvas(size_wh)
    tangent, normal = _sample_building_axes(rng)
    extent_px, spacing = float(np.hypot(*size_wh)) / 2, sample_log_uniform(rng, 16, 60)
    brick_length, steps = spacing * rng.uniform(2, 3.6), np.arange(-extent_px, extent_px, 4)
    thickness, jitter_px = round(sample_log_uniform(rng, 1, spacing / 8)), spacing * rng.uniform(0.015, 0.06)
    for course_index, offset in enumerate(np.arange(-extent_px, extent_px, spacing)):
        centre = np.divide(size_wh, 2) + normal * offset
        # The mortar has bulged out of some stretches, which are much more ragged than their neighbours.
        jitters_px = jitter_px * np.exp(0.6 * generate_noise_1d(rng, len(steps), 30)).clip(max=2.5)
        line = centre + np.outer(steps, tangent) + np.outer(jitters_px * generate_noise_1d(rng, len(steps), 3), normal)
        _draw_polyline(canvas, line, thickness, rng.uniform(0.3, 1))
        for position in np.arange(-extent_px + course_index % 2 * brick_length / 2, extent_px, brick_length):
            head_joint = (
                centre + tangent * (position + rng.normal(0, 2)) + np.outer((0.15 * spacing, 0.85 * spacing), normal)
            )
            _draw_polyline(canvas, head_joint, thickness, rng.uniform(0.1, 0.6))
    return _apply_weathering(rng, canvas)


def draw_overhang(rng: Generator, size_wh: Size) -> Floats:
    """Draw the shadow under a chipped ledge. Unlike a wide crack, it has one sharp edge and one soft edge."""
    signed_distance = _generate_line_distance_field(rng, size_wh)
    edge_noise = generate_fractal_noise(rng, size_wh, sample_log_uniform(rng, 8, 50), 0.6) * rng.uniform(0.5, 5)
    depth_px = sample_log_uniform(rng, 15, 90)
    shadow = np.clip(0.5 - (signed_distance - depth_px) / (depth_px * rng.uniform(0.4, 1.4)), 0, 1)
    log_gain = -np.clip(signed_distance + edge_noise, 0, 1) * (rng.uniform(0.6, 2) * shadow + rng.uniform(0, 0.8))
    return np.asarray(np.exp(cv2.GaussianBlur(log_gain, (0, 0), rng.uniform(0.5, 1.5))))


def draw_seam(rng: Generator, size_wh: Size) -> Floats:
    """Draw a straight line with chipped edges and uneven contrast: a pour line or a worn joint."""
    distance = _generate_line_distance_field(rng, size_wh)
    half_width = sample_log_uniform(rng, 0.7, 18)
    edge_noise = generate_fractal_noise(rng, size_wh, sample_log_uniform(rng, 4, 20), 0.7) * rng.uniform(
        0.2, 1.2 + half_width / 8
    )
    coverage = np.clip(half_width + edge_noise - np.abs(distance), 0, 1)
    dirt = np.clip(1 + rng.uniform(0, 0.7) * generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 8, 80)), 0, 2)
    log_gain = -sample_log_uniform(rng, 0.2, 2) * coverage * dirt
    if rng.random() < 0.5:  # The two sides are different surfaces, with different brightness.
        log_gain += rng.uniform(-1, 0.3) * np.clip(distance + edge_noise, 0, 1)
    return np.asarray(np.exp(cv2.GaussianBlur(log_gain, (0, 0), rng.uniform(0.4, 1.3))))


def draw_paving_joints(rng: Generator, size_wh: Size) -> Floats:
    """Draw one or two tooled joints. With chips and debris, each is as ragged as a crack, but it is straight."""
    log_gain = np.zeros(size_wh[::-1], np.float32)
    half_width = sample_log_uniform(rng, 1.5, 10)
    for _ in range(1 if rng.random() < 0.75 else 2):
        distance = _generate_line_distance_field(rng, size_wh) / np.float32(half_width)
        roughness = rng.uniform(0.15, 0.6)
        near_edge, far_edge, debris = (
            generate_fractal_noise(rng, size_wh, half_width * rng.uniform(1.5, 7), 0.6) for _ in range(3)
        )
        inset = np.minimum(1 + distance + roughness * near_edge, 1 - distance + roughness * far_edge)
        shadow = np.clip(half_width * inset, 0, 1) * np.clip(3 * (rng.uniform(0.2, 2.5) - debris), 0.15, 1)
        bevel_offset = rng.uniform(1.5, 2.5)
        bevel = np.clip(half_width * (1 - np.abs(distance - bevel_offset + roughness * far_edge)), 0, 1)
        bevel_edge = np.clip(1.2 - half_width * np.abs(distance - bevel_offset - 1 + roughness * debris), 0, 1)
        log_gain += rng.uniform(0, 0.35) * bevel - rng.uniform(0, 0.4) * bevel_edge - rng.uniform(0.4, 2) * shadow
    return np.asarray(np.exp(cv2.GaussianBlur(log_gain, (0, 0), rng.uniform(0.4, 1))))


def draw_cables(rng: Generator, size_wh: Size) -> Floats:
    """Draw smooth curves of constant thickness: cables, hoses, spray lines and sealant."""
    canvas = _create_canvas(size_wh)
    thickness = round(sample_log_uniform(rng, 1, 30))
    for _ in range(rng.integers(1, 4)):
        _draw_polyline(canvas, _generate_smooth_curve(rng, size_wh, sample_log_uniform(rng, 0.002, 0.15)), thickness)
    return 1 - canvas * np.float32(rng.uniform(0.3, 0.95) / 255)


def draw_pipes(rng: Generator, size_wh: Size) -> Floats:
    """Draw a pipe, rail or wire, and its shadow. It has corners like a crack, but long straight runs between them."""
    canvas = _create_canvas(size_wh)
    thickness = round(sample_log_uniform(rng, 1, 18))
    angles = sample_building_angle(rng) + np.cumsum(rng.choice((-2, -1, 1, 2), 6) * rng.uniform(0.3, 0.8))
    runs_xy = compute_unit_vector(angles).T * (rng.uniform(60, 220, (6, 1)) + 3 * thickness)
    corners_xy = np.cumsum(runs_xy, axis=0)
    corners_xy += rng.uniform((0, 0), size_wh) - corners_xy[2]
    _draw_polyline(canvas, corners_xy, thickness)
    for clamp_xy in corners_xy[:-1] + runs_xy[1:] * rng.random((5, 1)) if rng.random() < 0.4 else ():
        _draw_polyline(canvas, clamp_xy + rng.normal(0, 1.5, (2, 2)), thickness + int(rng.integers(2, 6)))
    return _render_raised_object(rng, canvas, thickness)


def draw_chain(rng: Generator, size_wh: Size) -> Floats:
    """Draw a chain or a twisted cable, whose edges are as uneven as a crack's, but periodic."""
    canvas = _create_canvas(size_wh)
    curve = _generate_smooth_curve(rng, size_wh, sample_log_uniform(rng, 0.002, 0.03))
    half_width_px = sample_log_uniform(rng, 1.2, 6)
    tangents = np.gradient(curve, axis=0) / 4
    phases = 4 * np.arange(len(curve)) / (half_width_px * rng.uniform(1.6, 5))
    offsets_xy = tangents[:, ::-1] * (-1, 1) * half_width_px * np.sin(phases)[:, None]
    thickness = max(round(half_width_px * rng.uniform(0.4, 1)), 1)
    for strand in (curve + offsets_xy, curve - offsets_xy):
        _draw_polyline(canvas, strand, thickness)
    return _render_raised_object(rng, canvas, thickness)


def draw_facets(rng: Generator, size_wh: Size) -> Floats:
    """Draw the corner of a recess or of a block: plane faces of different brightness, with dirt where they meet."""
    distances = np.stack([_generate_line_distance_field(rng, size_wh) * rng.choice((-1, 1)) for _ in range(4)])
    log_gains = rng.uniform(-1, 0.2, len(distances)).astype(np.float32) * np.float32(rng.uniform(0.2, 1.3))
    log_gain = log_gains[distances.argmax(axis=0)]
    edge_distance = np.diff(np.sort(distances, axis=0)[-2:], axis=0)[0]
    dirt = np.clip(1 + 0.5 * generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 8, 80)), 0, 2)
    log_gain -= rng.uniform(0, 1) * dirt * np.exp(-edge_distance / sample_log_uniform(rng, 1, 8))
    return np.asarray(np.exp(cv2.GaussianBlur(log_gain, (0, 0), rng.uniform(0.5, 1.3))))


def draw_sealant(rng: Generator, size_wh: Size) -> Floats:
    """Draw a wide, smoothly curved band of tar or resin with irregular edges."""
    canvas = _create_canvas(size_wh)
    thickness = round(rng.uniform(16, 50))
    curve = _generate_smooth_curve(rng, size_wh, sample_log_uniform(rng, 0.002, 0.04))
    _draw_polyline(canvas, curve, thickness)
    band_level = cv2.blur(canvas * np.float32(1 / 255), (thickness // 2, thickness // 2)) - 0.5
    band_level += rng.uniform(0, 0.13) * generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 2, 7))
    band_level += rng.uniform(0, 0.13) * generate_noise_2d(rng, size_wh, 50)
    sheen = 1 + rng.uniform(-0.5, 0.1) * np.clip(5 * band_level - 1.5, 0, 1)
    coverage = np.clip(12 * band_level, 0, 1)
    if rng.random() < 0.5:  # The squeegee leaves streaks along the band, and stones show through at its margins.
        streaks = _create_canvas(size_wh)
        for _ in range(6):
            _draw_polyline(
                streaks, curve + rng.uniform(-0.4, 0.4, 2) * thickness, int(rng.integers(1, 6)), rng.random()
            )
        sheen *= 1 - rng.uniform(0.2, 0.7) * cv2.blur(streaks, (3, 3)) / np.float32(255)
        margin = cv2.blur(canvas * np.float32(1 / 255), (thickness, thickness)) * rng.uniform(2, 6)
        margin *= 1 + 0.5 * generate_noise_2d(rng, size_wh, 60)
        coverage = np.maximum(coverage, np.clip(margin - 1.3 + generate_noise_2d(rng, size_wh, 4), 0, 1) * (margin > 0))
    return np.asarray(np.exp(-rng.uniform(0.6, 2.4) * coverage * sheen))


def draw_graffiti(rng: Generator, size_wh: Size) -> Floats:
    """Draw looping strokes of spray paint or marker pen."""
    canvas = _create_canvas(size_wh)
    thickness = round(sample_log_uniform(rng, 1, 20))
    for _ in range(rng.integers(1, 6)):
        loop_offsets = cv2.resize(rng.standard_normal((rng.integers(3, 9), 2)), (2, 80), interpolation=cv2.INTER_CUBIC)
        baseline_offsets = np.outer(
            np.linspace(-1, 1, 80), compute_unit_vector(sample_building_angle(rng))
        ) * rng.uniform(0, 3)
        _draw_polyline(
            canvas,
            rng.uniform((0, 0), size_wh) + (loop_offsets + baseline_offsets) * (thickness + 3) * rng.uniform(2, 8),
            thickness,
        )
    coverage = cv2.GaussianBlur(canvas * np.float32(1 / 255), (0, 0), 0.4 + thickness * rng.uniform(0, 0.2))
    coverage = coverage * (1 + rng.uniform(0, 0.2) * generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 2, 40)))
    return np.asarray(np.exp(-sample_log_uniform(rng, 0.25, 2) * coverage))


def draw_plants(rng: Generator, size_wh: Size) -> Floats:
    """Draw stems that branch and taper, with or without leaves, or their shadows."""
    canvas = _create_canvas(size_wh)
    leaf_px = sample_log_uniform(rng, 4, 25) if rng.random() < 0.7 else 0
    stems = [(rng.uniform((0, 0), size_wh), rng.uniform(0, 2 * np.pi), sample_log_uniform(rng, 2, 8))]
    for _ in range(rng.integers(4, 30)):
        root, angle, thickness = stems[rng.integers(len(stems))]
        angles = angle + rng.normal(0, 0.5) + np.linspace(0, rng.normal(0, 0.4), 12)
        points = root + np.cumsum(compute_unit_vector(angles).T, axis=0) * rng.uniform(2, 10)
        _draw_polyline(canvas, np.vstack([root, points]), max(round(thickness), 1))
        stems += [(points[index], angles[index], 0.75 * thickness) for index in (5, 11)]
        for x, y in points[rng.integers(12, size=2 if leaf_px else 0)].tolist():
            cv2.ellipse(canvas, ((x, y), (leaf_px, leaf_px / 2), rng.uniform(0, 180)), (rng.uniform(100, 255),), -1)
    coverage = cv2.GaussianBlur(canvas * np.float32(1 / 255), (0, 0), sample_log_uniform(rng, 0.4, 2))
    return np.asarray(np.exp(-sample_log_uniform(rng, 0.3, 1.8) * coverage))


def draw_branch_shadow(rng: Generator, size_wh: Size) -> Floats:
    """Draw the shadow of a bare branch. It bends like a crack, but has a penumbra over a surface that stays sharp."""
    width_px = sample_log_uniform(rng, 5, 28)
    half_span_xy = compute_unit_vector(rng.uniform(0, np.pi)) * max(size_wh)
    centre_xy = rng.uniform(0.1, 0.9, 2) * size_wh
    start_xy, end_xy = centre_xy - half_span_xy, centre_xy + half_span_xy
    if rng.random() < 0.5:
        paths = generate_branching_crack(rng, start_xy, end_xy, width_px, (0.02, 0.1))
        coverage, _ = rasterise_cracks(paths, size_wh)
    else:
        # The width that is passed here sets the length of the straight segments.
        points = GroundTruthCrack.from_endpoints(rng, complex(*start_xy), complex(*end_xy), rng.uniform(20, 80)).points
        white = np.full(size_wh[::-1], 255, np.uint8)
        coverage = 1 - draw_cracks(white, [GroundTruthCrack(points, width_px, depth=1)]) / np.float32(255)
    penumbra_px = max(width_px * rng.uniform(0.15, 0.35), rng.uniform(1.8, 3))
    return np.asarray(1 - rng.uniform(0.3, 0.7) * cv2.GaussianBlur(coverage, (0, 0), penumbra_px))


def draw_grass(rng: Generator, size_wh: Size) -> Floats:
    """Draw overlapping blades of grass or straw, with dark gaps between them, over part or all of the image."""
    canvas = np.full(size_wh[::-1], 40, np.uint8)
    blade_px = sample_log_uniform(rng, 10, 70)
    blade_count = min(round(rng.uniform(15, 40) * size_wh[0] * size_wh[1] / blade_px**2), 1500)
    roots_xy = rng.uniform((0, 0), size_wh, (blade_count, 2))
    angles = rng.uniform(0, np.pi) + rng.normal(0, rng.uniform(0.3, 2), blade_count)
    blades = np.stack([roots_xy, roots_xy + blade_px * compute_unit_vector(angles).T], axis=1).astype(np.int32)
    for layer_index, layer in enumerate(np.array_split(blades, 8)):
        level = 70 + 20 * layer_index + rng.uniform(-20, 20)
        cv2.polylines(canvas, list(layer), False, (level,), 1 + int(blade_px / 25), cv2.LINE_AA)
    edge_distances_px = _generate_line_distance_field(rng, size_wh) + 6 * generate_fractal_noise(rng, size_wh, 20)
    coverage = np.clip(edge_distances_px + rng.choice((0, 1000)), 0, 1)
    return np.asarray(1 + coverage * (canvas / np.float32(rng.uniform(130, 260)) - 1), np.float32)


def draw_scratches(rng: Generator, size_wh: Size) -> Floats:
    canvas = _create_canvas(size_wh)
    for _ in range(rng.integers(1, 12)):
        start = rng.uniform((0, 0), size_wh)
        end = start + compute_unit_vector(rng.uniform(0, 2 * np.pi)) * sample_log_uniform(rng, 6, 150)
        _draw_polyline(canvas, np.array([start, end]), int(rng.integers(1, 4)), rng.uniform(0.4, 1))
    return _apply_weathering(rng, canvas)


def draw_drips(rng: Generator, size_wh: Size) -> Floats:
    streaks = generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 2, 14), aspect_ratio=rng.uniform(10, 50))
    wetness = np.clip(streaks + 0.7 * generate_noise_2d(rng, size_wh, 80) - rng.uniform(0.2, 1.4), 0, 1.5)
    return np.exp(-rng.uniform(0.15, 0.7) * wetness)


def draw_patches(rng: Generator, size_wh: Size) -> Floats:
    """Draw regions with an irregular boundary: stains, shadows, repairs and peeled paint."""
    noise = generate_fractal_noise(rng, size_wh, sample_log_uniform(rng, 25, 250), rng.uniform(0.1, 0.5))
    coverage = np.clip((noise - rng.uniform(0, 1.6)) * sample_log_uniform(rng, 2, 50), 0, 1)
    return np.exp(rng.uniform(-1.1, 0.4) * coverage)


def draw_grime(rng: Generator, size_wh: Size) -> Floats:
    """Draw the layered soiling of an old surface: damp areas, run-off and speckle. A crack stays visible under it."""
    damp = generate_fractal_noise(rng, size_wh, sample_log_uniform(rng, 30, 160), rng.uniform(0.3, 0.7))
    log_gain = -rng.uniform(0.15, 0.7) * np.clip((damp - rng.uniform(-0.3, 0.9)) * sample_log_uniform(rng, 1, 8), 0, 1)
    log_gain += rng.uniform(0, 0.08) * generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 1.5, 5))
    return np.asarray(np.exp(log_gain) * draw_drips(rng, size_wh) ** rng.uniform(0, 0.8), np.float32)


def draw_holes(rng: Generator, size_wh: Size) -> Floats:
    canvas = _create_canvas(size_wh)
    for _ in range(rng.integers(1, 10)):
        radius = sample_log_uniform(rng, 2, 22)
        centre = rng.uniform((0, 0), size_wh).tolist()
        cv2.ellipse(canvas, (centre, (2 * radius, radius * rng.uniform(1, 2)), rng.uniform(0, 180)), (255,), -1)
    return _apply_weathering(rng, canvas)


def draw_lettering(rng: Generator, size_wh: Size) -> Floats:
    canvas = _create_canvas(size_wh)
    for _ in range(rng.integers(1, 4)):
        text = "".join(rng.choice(list(string.ascii_letters + string.digits + " .:/-"), 12))
        origin = int(rng.integers(-60, size_wh[0])), int(rng.integers(size_wh[1]))
        font, thickness = int(rng.integers(8)), int(rng.integers(1, 4))
        cv2.putText(canvas, text, origin, font, sample_log_uniform(rng, 0.5, 3), (255,), thickness, cv2.LINE_AA)
    return 1 + canvas * np.float32(rng.choice((-0.9, -0.6, 1.0)) / 255)


def draw_band(rng: Generator, size_wh: Size) -> Floats:
    """Draw a wide straight band: a beam, a pipe, its shadow or the black border of a video."""
    canvas = _create_canvas(size_wh)
    angle = sample_building_angle(rng)
    line = rng.uniform((0, 0), size_wh) + np.outer((-1, 1), compute_unit_vector(angle)) * np.hypot(*size_wh)
    _draw_polyline(canvas, line, round(sample_log_uniform(rng, 12, 200)))
    return 1 - canvas * np.float32(min(rng.uniform(0.3, 1.2), 1) / 255)


DISTRACTOR_PROBABILITIES: dict[Callable[[Generator, Size], Floats], float] = {
    draw_joints: 0.08,
    draw_grooves: 0.05,
    draw_brick_courses: 0.07,
    draw_overhang: 0.05,
    draw_seam: 0.06,
    draw_paving_joints: 0.09,
    draw_sealant: 0.06,
    draw_cables: 0.05,
    draw_pipes: 0.06,
    draw_chain: 0.02,
    draw_facets: 0.04,
    draw_graffiti: 0.06,
    draw_plants: 0.03,
    draw_branch_shadow: 0.07,
    draw_grass: 0.03,
    draw_scratches: 0.04,
    draw_drips: 0.04,
    draw_patches: 0.04,
    draw_holes: 0.02,
    draw_lettering: 0.02,
    draw_band: 0.02,
}
"""The probability with which `draw_random_distractor` selects each function."""


def draw_random_distractor(rng: Generator, size_wh: Size) -> Floats:
    return list(DISTRACTOR_PROBABILITIES)[
        rng.choice(len(DISTRACTOR_PROBABILITIES), p=list(DISTRACTOR_PROBABILITIES.values()))
    ](rng, size_wh)


def _sample_building_axes(rng: Generator) -> tuple[Floats, Floats]:
    angle = sample_building_angle(rng)
    return compute_unit_vector(angle), compute_unit_vector(angle + np.pi / 2)


def _generate_line_distance_field(rng: Generator, size_wh: Size) -> Floats:
    """Return the signed distance from each pixel to a random line."""
    angle = sample_building_angle(rng)
    x, y = np.indices(size_wh[::-1], np.float32)[::-1] - rng.uniform((0, 0), size_wh).astype(np.float32)[:, None, None]
    return np.asarray(x * np.float32(np.sin(angle)) - y * np.float32(np.cos(angle)))


def _generate_smooth_curve(rng: Generator, size_wh: Size, curvature: float) -> Floats:
    """Return a curve through the image whose direction changes by about `curvature` radians per 4 px."""
    angle_steps = curvature * generate_noise_1d(rng, 160, rng.uniform(15, 80))
    points = np.cumsum(4 * compute_unit_vector(rng.uniform(0, 2 * np.pi) + np.cumsum(angle_steps)).T, axis=0)
    return np.asarray(points - points[80] + rng.uniform((0, 0), size_wh))


def _create_canvas(size_wh: Size) -> Gray:
    return np.zeros(size_wh[::-1], np.uint8)


def _draw_polyline(canvas: Gray, points_xy: Floats, thickness: int, intensity: float = 1) -> None:
    points = np.rint(points_xy * 8).astype(np.int32)
    cv2.polylines(canvas, [points], False, (255 * intensity,), thickness, cv2.LINE_AA, shift=3)


def _render_raised_object(rng: Generator, canvas: Gray, thickness: int) -> Floats:
    """Shade the object on `canvas` as a cylinder that is lit from one side, and add its shadow on the other."""
    coverage = cv2.GaussianBlur(canvas * np.float32(1 / 255), (0, 0), rng.uniform(0.4, 1.1))
    light_direction = compute_unit_vector(rng.uniform(0, 2 * np.pi))

    def cast_shadow(offset_px: float, penumbra_px: float) -> Floats:
        shifted = cv2.warpAffine(
            coverage, np.column_stack([np.eye(2), offset_px * light_direction]), canvas.shape[::-1]
        )
        return np.asarray(cv2.GaussianBlur(shifted, (0, 0), penumbra_px))

    shadow = rng.uniform(0, 0.9) * cast_shadow(
        thickness * rng.uniform(0.3, 1.5) + rng.uniform(1, 4), rng.uniform(0.6, 3)
    )
    shading = rng.uniform(0, 0.8) * cast_shadow(thickness / 2, 0.3 + thickness / 5) + rng.uniform(-0.3, 1.3)
    return np.asarray(np.exp(-coverage * shading - (1 - coverage) * shadow), np.float32)


def _apply_weathering(rng: Generator, canvas: Gray) -> Floats:
    size_wh = canvas.shape[1], canvas.shape[0]
    marks: Floats = cv2.GaussianBlur(canvas * np.float32(1 / 255), (0, 0), sample_log_uniform(rng, 0.4, 1.6))
    wear = np.clip(
        1 + rng.uniform(0, 0.6) * generate_fractal_noise(rng, size_wh, sample_log_uniform(rng, 6, 60), 0.7), 0, 2
    )
    if rng.random() < 0.25:  # Dirt darkens some segments, and the others have low contrast.
        wear *= np.clip(4 * generate_noise_2d(rng, size_wh, sample_log_uniform(rng, 15, 70)), 0.25, 1)
    contrast = -sample_log_uniform(rng, 0.12, 1.6) if rng.random() < 0.85 else rng.uniform(0.1, 0.6)
    if rng.random() < 0.4:  # Directional light adds a highlight on one side.
        marks -= np.roll(marks, rng.integers(-3, 4, 2), (0, 1)) * np.float32(rng.uniform(0.1, 0.4))
    return np.exp(contrast * marks * wear)
