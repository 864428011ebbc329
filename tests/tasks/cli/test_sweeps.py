"""Tables spread over Ray and over submitit's local processes."""

import os
import secrets
import shlex
import shutil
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
TABLE = ["table=table5", "table.models=[doomed.yaml,sound.yaml]", "data.path=photos", "eval.resamples=50"]
RUN = [sys.executable, "-c", "from quantlib_tasks.cli import main; main()", "-m", *TABLE]
# Ray listens on every interface and asks cloud metadata services where it is, so it gets a network of its own.
APART = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x49))"
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1", "RAY_ADDRESS": "127.0.0.1:6379"}
ENVIRONMENT["RAY_AUTH_TOKEN"] = secrets.token_hex()
# The serial run has the test suite's modules loaded, and they count as the model's imports.
OF_THE_PROCESS = ["select_seconds", "id", "code_digest"]


@pytest.fixture
def serial(colours):
    Path("dying.py").write_text(DYING)
    write_model_file("doomed", "dying")
    write_model_file("sound")
    quantlib_run(*TABLE, "output=serial")
    return scores("serial", "table5").drop(columns=OF_THE_PROCESS)


def run(command):
    return subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=400)


def test_a_killed_worker_loses_only_its_row_and_the_table_then_equals_the_serial_one(serial):
    Path("die").touch()
    failed = run([*RUN, "hydra/launcher=submitit_local"])
    assert failed.returncode == 1 and "doomed: its job did not finish" in failed.stderr
    assert set(scores().model) == {"sound"}
    Path("die").unlink()
    assert (resumed := run([*RUN, "hydra/launcher=submitit_local"])).returncode == 0, resumed.stderr
    assert scores("outputs", "table5").drop(columns=OF_THE_PROCESS).equals(serial)


def test_the_gpu_preset_joins_a_running_ray_cluster(serial):
    if not shutil.which("unshare") or run([*APART, "true"]).returncode:
        pytest.skip("this machine gives no private network")
    start = ["start", "--head", "--node-ip-address=127.0.0.1", "--num-gpus=2", "--include-dashboard=false"]
    steps = [
        [sys.executable, "-c", LOOPBACK_UP],
        [str(Path(sys.executable).with_name("ray")), *start],
        [*RUN, "hydra/launcher=ray_gpu", "device=cpu"],
    ]
    joined = run([*APART, "sh", "-c", " && ".join(map(shlex.join, steps))])
    assert joined.returncode == 0 and "existing Ray cluster" in joined.stderr, joined.stderr
    assert scores("outputs", "table5").drop(columns=OF_THE_PROCESS).equals(serial)
