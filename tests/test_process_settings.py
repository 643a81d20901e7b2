import os
import subprocess
import sys

COUNT_THREADS_AFTER_COMMAND = """
import atexit, os, sys
from streamer.cli.app import main

@atexit.register
def print_thread_count():
    import numpy
    print(len(os.listdir("/proc/self/task")))

sys.argv = ["crack-streamer", "--version"]
main()
"""


def test_command_starts_no_blas_threads():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    output = subprocess.check_output([sys.executable, "-c", COUNT_THREADS_AFTER_COMMAND], env=environment, text=True)
    assert output.split()[-1] == "1"
