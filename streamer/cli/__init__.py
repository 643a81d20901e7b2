"""The `crack-streamer` command."""
