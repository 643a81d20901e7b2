"""Finds the keyframes that look like each keyframe, without comparing all pairs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import cv2
import numpy as np

from streamer.arrays import Array
from streamer.mapping.features import Keypoints

_SIGNATURE_DTYPE = np.dtype([("descriptor", "i1", 48), ("angle_bin", "u1")])
_SIGNATURE_LENGTH = 400
_NEIGHBOUR_COUNT = 7
_ANGLE_BIN_COUNT = 18
_MAX_DISTANCE = 42
"""Between the reduced descriptors of one point in two images."""
_MIN_VOTE_COUNT = 5
_MAX_CANDIDATE_COUNT = 16
_MAX_INDEXED_KEYFRAME_COUNT = 1024
"""An index of this many keyframes takes about 200 MB."""
_FLANN_RANDOMISED_KD_TREES: dict[str, bool | int | float | str] = {"algorithm": 1, "trees": 2}
_FLANN_SEARCH_PARAMETERS: dict[str, bool | int | float | str] = {"checks": 48}


def compute_signature(keypoints: Keypoints | None) -> bytes:
    """Reduce the most distinctive descriptors to the six lowest spatial frequencies of each gradient orientation."""
    if keypoints is None:
        return b""
    cosines = np.cos(np.pi * np.outer(np.arange(4), np.arange(4) + 0.5) / 4)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    basis = np.array([np.outer(cosines[y], cosines[x]).ravel() for y in range(3) for x in range(3 - y)], np.float32)
    histograms = keypoints.descriptors[:_SIGNATURE_LENGTH].reshape(-1, 16, 8).astype(np.float32)
    signature = np.zeros(len(histograms), _SIGNATURE_DTYPE)
    signature["descriptor"] = np.clip(np.rint(basis @ histograms / 4), -127, 127).reshape(-1, 48)
    signature["angle_bin"] = keypoints.angles_deg[:_SIGNATURE_LENGTH] * _ANGLE_BIN_COUNT // 360
    return signature.tobytes()


def find_similar_keyframes(
    signatures: Mapping[int, bytes], query_ids: Collection[int], indexed_ids: Collection[int] | None = None
) -> dict[int, list[int]]:
    """For each of `query_ids`, return the most similar keyframes that have a lower id, best first.

    Each descriptor votes for the keyframes of its nearest neighbours. Only the votes for one rotation count.
    `indexed_ids` restricts the candidates.
    """
    tables = {key: np.frombuffer(value, _SIGNATURE_DTYPE) for key, value in signatures.items() if value}
    votes: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for batch_ids in batched(
        sorted(tables.keys() & (tables if indexed_ids is None else indexed_ids)), _MAX_INDEXED_KEYFRAME_COUNT
    ):
        indexed = np.concatenate([tables[key] for key in batch_ids])
        owner_ids = np.repeat(batch_ids, [len(tables[key]) for key in batch_ids])
        descriptors = indexed["descriptor"].astype(np.float32)  # The index holds no reference to its data.
        with ThreadPoolExecutor(1) as executor:  # A new thread has OpenCV's default seed, so the result is repeatable.
            index = executor.submit(
                lambda data: cv2.flann.Index(data, _FLANN_RANDOMISED_KD_TREES), descriptors
            ).result()
        for query_id in tables.keys() & query_ids:
            neighbours, squared_distances = index.knnSearch(
                tables[query_id]["descriptor"].astype(np.float32),
                min(_NEIGHBOUR_COUNT, len(indexed)),
                params=_FLANN_SEARCH_PARAMETERS,
            )
            neighbours = neighbours.astype(np.intp)
            is_vote = (squared_distances < _MAX_DISTANCE**2) & (owner_ids[neighbours] != query_id)
            rotations = indexed["angle_bin"][neighbours].astype(int) - tables[query_id]["angle_bin"][:, None]
            for other_id, count in _count_votes(owner_ids[neighbours][is_vote], rotations[is_vote]).items():
                later_votes, earlier_id = votes[max(query_id, other_id)], min(query_id, other_id)
                later_votes[earlier_id] = max(later_votes[earlier_id], count)
    return {key: [other_id for other_id, _ in votes[key].most_common(_MAX_CANDIDATE_COUNT)] for key in query_ids}


def _count_votes(owner_ids: Array, rotation_bins: Array) -> dict[int, int]:
    unique_ids, rows = np.unique(owner_ids, return_inverse=True)
    histograms = np.zeros((len(unique_ids), _ANGLE_BIN_COUNT), int)
    np.add.at(histograms, (rows, rotation_bins % _ANGLE_BIN_COUNT), 1)
    peaks = (histograms + np.roll(histograms, 1, axis=1)).max(axis=1)
    counts = peaks - 2 * histograms.sum(axis=1) // _ANGLE_BIN_COUNT  # Chance votes are spread over all rotations.
    is_candidate = counts >= _MIN_VOTE_COUNT
    return dict(zip(unique_ids[is_candidate].tolist(), counts[is_candidate].tolist(), strict=True))
