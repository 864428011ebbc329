"""Work on a large model one transformer block at a time, with the activations between blocks on the disk."""

from .planning import plans_by_block
from .stages import Stages, at_batch, blocks_of

__all__ = ["Stages", "at_batch", "blocks_of", "plans_by_block"]
