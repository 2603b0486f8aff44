"""Run every check that a change must pass, with the tools of the Python environment that runs this file."""

import os
import subprocess
import sys
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[1]
COMMANDS = [
    ["ruff", "check"],
    ["ruff", "format", "--check"],
    ["lint-imports"],
    ["mypy"],
    ["pytest", "-q", "-n", "2", "--dist", "loadgroup"],
]


def start_command(command):
    """Start a tool from the interpreter's directory, and return its process."""
    tool_name, *arguments = command
    executable = Path(sys.executable).with_name(tool_name)
    return subprocess.Popen([executable, *arguments], cwd=PROJECT_ROOT)


def main():
    """Run `COMMANDS`, and exit with an error that lists those that failed."""
    # Several tests start a subprocess, and without bytecode files each would compile PyTorch's modules again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # A test with two threads shares its cores with another test, which makes OpenMP's spin-waiting ten times slower.
    os.environ["OMP_WAIT_POLICY"] = "passive"

    # The commands run concurrently, since mypy alone would leave a core idle for a minute or more.
    processes = [start_command(command) for command in COMMANDS]
    failed_commands = []
    for command, process in zip(COMMANDS, processes, strict=True):
        exit_status = process.wait()
        if exit_status != 0:
            failed_commands.append(" ".join(command))
    if failed_commands:
        sys.exit(f"Failed: {'; '.join(failed_commands)}")


if __name__ == "__main__":
    main()
