"""Speed, beside the peers."""

import torch

# ModelOpt decorates a few helpers with torch.jit.script, which torch 2.16 no longer has. They run as plain Python.
vars(torch.jit).setdefault("script", lambda function: function)
