"""Finds the best smooth path through a table of scores, with the Viterbi algorithm."""

import numpy as np

from streamer.arrays import Array, Floats, Ints


def find_best_path(scores: Floats, penalties: Floats, is_connected: Array, *, has_free_end: bool = False) -> Ints:
    """Return one column for each row of `scores`. With `has_free_end`, the path ends where its total is highest.

    `penalties[i, j]` is the cost of moving between two columns. It applies after each row that `is_connected`.
    """
    totals = scores.copy()
    for index, has_penalty in enumerate(is_connected):
        totals[index + 1] += (totals[index] - has_penalty * penalties).max(axis=1)
    last_index = int(totals.max(axis=1).argmax()) if has_free_end else len(totals) - 1
    path = [int(totals[last_index].argmax())]
    for index in reversed(range(last_index)):
        path.append(int((totals[index] - is_connected[index] * penalties[path[-1]]).argmax()))
    return np.array(path[::-1])
