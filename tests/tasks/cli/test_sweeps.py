"""Tables spread over Ray, on loopback, and over submitit's local processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ..runner_support import quantlib_run, scores, write_model_file

# The second row's worker dies as soon as it builds its model.
DYING = """
import os, signal
from pathlib import Path
from colournet import build as build_colours

def build():
    if Path("die").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return build_colours()
"""
LAUNCHERS = {
    "ray": [
        "hydra/launcher=ray",
        "+hydra.launcher.ray.init={num_cpus:2,include_dashboard:false,_node_ip_address:127.0.0.1}",
        "+hydra.launcher.ray.remote.max_retries=0",
    ],
    "submitit": ["hydra/launcher=submitit_local"],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_killed_worker_loses_only_its_row_and_the_table_then_equals_the_serial_one(launcher, colours):
    Path("dying.py").write_text(DYING)
    write_model_file("doomed", "dying")
    write_model_file("sound")
    table = ["table=table5", "table.models=[doomed.yaml,sound.yaml]", "data.path=photos", "eval.resamples=50"]
    quantlib_run(*table, "output=serial")

    def spread():
        command = [
            sys.executable,
            "-c",
            "from quantlib_tasks.cli import main; main()",
            "-m",
            *table,
            *LAUNCHERS[launcher],
        ]
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    Path("die").touch()
    failed = spread()
    assert failed.returncode == 1 and "doomed: its job did not finish" in failed.stderr
    assert set(scores().model) == {"sound"}
    Path("die").unlink()
    assert (resumed := spread()).returncode == 0, resumed.stderr
    spread_out, serial = (scores(output, "table5").drop(columns="select_seconds") for output in ("outputs", "serial"))
    assert spread_out.equals(serial)
