"""The Python API for whole inputs: `analyze`, `iter_events` and `open_results`."""
