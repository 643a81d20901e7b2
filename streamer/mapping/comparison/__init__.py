"""Compares two inspections. `compare_inspections` is the entry point, and docs/comparing.md describes the method."""

from streamer.mapping.comparison.changes import CHANGE_TYPES, ChangeType, ComparedPart, CrackChange, Reason, SizeChange
from streamer.mapping.comparison.classification import compare_inspections
from streamer.mapping.comparison.inspections import MappedCrack, MappedInspection

__all__ = [
    "CHANGE_TYPES",
    "ChangeType",
    "ComparedPart",
    "CrackChange",
    "MappedCrack",
    "MappedInspection",
    "Reason",
    "SizeChange",
    "compare_inspections",
]
