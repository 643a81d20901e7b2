"""Gives a plane its coordinates: which way is up, the size of a unit, and the origin."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from streamer.arrays import Floats
from streamer.inspection.keyframe import Keyframe
from streamer.inspection.scale import compute_georeferenced_scale
from streamer.mapping.camera import (
    CameraPoses,
    build_intrinsics,
    build_rectifiers,
    compute_attitude,
    estimate_slope_prior,
)
from streamer.mapping.homography import get_corners, transform_points
from streamer.mapping.links import StoredKeyframe
from streamer.mapping.planes import Plane
from streamer.mapping.surface import Surface, SurfaceKeyframe

_MIN_LEVEL_COSINE = 0.9
_MIN_RECTIFYING_KEYFRAME_COUNT = 3
_ASSUMED_TILT_UNCERTAINTY = 0.5
"""The fraction of an oblique view's correction that is uncertain, if the tilt or the focal length is assumed."""


def build_surface(name: str, plane: Plane, stored_keyframes: Mapping[int, StoredKeyframe]) -> Surface:
    stored = [stored_keyframes[keyframe_id] for keyframe_id in sorted(plane.poses)]
    keyframes = [item.keyframe for item in stored]
    poses = np.reshape([plane.poses[item.id] for item in stored], (-1, 3, 3))
    intrinsics = np.array([build_intrinsics(keyframe) for keyframe in keyframes])
    cameras = CameraPoses.from_homographies(poses)
    pixel_sizes = cameras.ranges / intrinsics[:, 0, 0]
    up, up_direction = _find_up_direction(keyframes, cameras)
    factor = -1j * abs(up_direction) / up_direction / np.median(pixel_sizes)
    to_upright = np.array([[factor.real, -factor.imag, 0], [factor.imag, factor.real, 0], [0, 0, 1]])
    matrices = to_upright @ poses @ np.linalg.inv(intrinsics)
    if len(keyframes) == 1:  # A keyframe whose pixels are not square is never registered to another.
        matrices = _build_pixel_shape(keyframes[0]) @ matrices
    corners_xy = transform_points(matrices[:, None], np.array([get_corners(item.size_wh) for item in keyframes]))
    matrices[:, :2] -= (corners_xy.min(axis=(0, 1)) + 0.5)[:, None] * matrices[:, 2:]
    matrices /= matrices[:, 2:, 2:]
    pixel_sizes *= abs(factor)
    mm_per_unit, scale_uncertainty = _estimate_scale(keyframes, pixel_sizes, cameras)
    errors = np.array([plane.errors_px[item.id] for item in stored]) * pixel_sizes
    return Surface(
        name=name,
        keyframes=[
            SurfaceKeyframe(item.id, item.pass_id, item.keyframe, tuple(matrix.ravel().tolist()), error)
            for item, matrix, error in zip(stored, matrices, errors.tolist(), strict=True)
        ],
        mm_per_unit=mm_per_unit,
        scale_uncertainty=scale_uncertainty,
        up=up,
        registration_error=float(np.sqrt(np.mean(errors**2))),
    )


def _build_pixel_shape(keyframe: Keyframe) -> Floats:
    """Return the homography that gives an orthomosaic's pixels their shape on the ground. It preserves areas."""
    matrix, georeference = np.eye(3), keyframe.telemetry.georeference if keyframe.telemetry else None
    if georeference and (scale := compute_georeferenced_scale(georeference)) and scale.pixel_axes:
        matrix[:2, :2] = np.transpose(scale.pixel_axes)
    return matrix


def _find_up_direction(
    keyframes: Sequence[Keyframe], cameras: CameraPoses
) -> tuple[Literal["zenith", "north", "image"], complex]:
    """Return what is up, and its direction in the plane's coordinates."""
    rectifiers = build_rectifiers(cameras.slopes_xy)
    attitudes = {index: value for index, item in enumerate(keyframes) if (value := compute_attitude(item)) is not None}
    up: Literal["zenith", "north", "image"] = "image"
    directions = {index: np.array([0, -1, 0]) for index in range(len(keyframes))}
    if attitudes:
        level_cosine = np.mean([abs(attitude[2] @ rectifiers[index, 2]) for index, attitude in attitudes.items()])
        northward = {
            index: attitude[0]
            for index, attitude in attitudes.items()
            if (telemetry := keyframes[index].telemetry) and telemetry.yaw_deg is not None
        }
        if level_cosine < _MIN_LEVEL_COSINE:
            up, directions = "zenith", {index: -attitude[2] for index, attitude in attitudes.items()}
        elif northward:
            up, directions = "north", northward
    projected = np.array(
        [complex(*cameras.linear_maps[index] @ rectifiers[index, :2] @ vector) for index, vector in directions.items()]
    )
    mean = np.mean(projected / np.abs(projected))
    # The images of a lawnmower flight point both ways, so they have no mean direction.
    return up, complex(mean if abs(mean) > 0.7 else projected[0])


def _estimate_scale(
    keyframes: Sequence[Keyframe], pixel_sizes: Floats, cameras: CameraPoses
) -> tuple[float | None, float | None]:
    """Return the median of the most certain keyframes' scales, and its uncertainty.

    Errors of a stated scale or a lens are common to all keyframes, so more keyframes do not reduce the uncertainty.
    """
    uncertainties = np.array([(item.scale_uncertainty or 0) if item.mm_per_px else np.inf for item in keyframes])
    if math.isinf(uncertainties.min()):
        return None, None
    indices = np.flatnonzero(uncertainties <= 2 * uncertainties.min()).tolist()
    log_scales = np.log([keyframes[index].mm_per_px or 0 for index in indices] / pixel_sizes[indices])
    disagreement = np.std(log_scales) / math.sqrt(len(indices)) * 2
    is_tilt_known = all(item.focal_length_px for item in keyframes) and (
        len(keyframes) >= _MIN_RECTIFYING_KEYFRAME_COUNT or estimate_slope_prior(keyframes[0]).is_measured
    )
    tilt_uncertainty = 0 if is_tilt_known else _ASSUMED_TILT_UNCERTAINTY * (np.median(cameras.tilt_secants) - 1)
    return math.exp(np.median(log_scales)), math.hypot(
        np.median(uncertainties[indices]), disagreement, tilt_uncertainty
    )
