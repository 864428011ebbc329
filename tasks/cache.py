"""Where downloads and fine-tuned checkpoints are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path

FINETUNE_SETTINGS = "finetune.json"  # beside each fine-tuned checkpoint


def cache_folder() -> Path:
    return Path(os.environ.get("QUANTLIB_CACHE") or user_cache_path("quantlib"))


def finetuned_folder(glue_task: str) -> Path:
    return cache_folder() / "finetuned" / glue_task
