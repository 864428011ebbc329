"""Run Yosys and ABC, as pyosys ships them, in a folder of their own. No script holds a name that a user gave."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

VERSION = version("pyosys")
# In a process of its own, since Yosys ends the process at an error.
YOSYS = [sys.executable, "-P", "-c", "import sys; from pyosys import libyosys; libyosys.run_pass(sys.argv[1])"]
ABC = [str(files("pyosys") / "yosys-abc"), "-s", "-q"]


def run(tool: list[str], script: str, inputs: Mapping[str, bytes]) -> tuple[bytes, str]:
    """The file `out` that the script writes, and what it prints."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in inputs.items():
            Path(folder, name).write_bytes(content)
        done = subprocess.run([*tool, script], cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode or not Path(folder, "out").exists():
            last_lines = (done.stdout + done.stderr).strip().splitlines()[-2:]
            raise ValueError(f"{'ABC' if tool is ABC else 'Yosys'} failed: {' '.join(last_lines)}")
        return Path(folder, "out").read_bytes(), done.stdout
