"""Starts the programs that the requant package holds. It stands apart so that NumPy stays out."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    """Becomes the program that this script is named after."""
    program = Path(__file__).parent.parent / "requant" / "bin" / Path(sys.argv[0]).name
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, sys.argv)
