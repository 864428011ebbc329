"""The runner, from a checkout. An installed package has it as `quantlib-run`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules would shadow others of the same name
    if find_spec("quantlib_tasks") is None:
        environment = Path(__file__).resolve().parents[1] / ".venv"
        if not (python := environment / "bin" / "python").exists() or Path(sys.prefix) == environment:
            sys.exit("error: quantlib is not installed. Run `make install` first.")
        os.execv(python, [str(python), *sys.argv])

    from quantlib_tasks.cli import main

    main()
