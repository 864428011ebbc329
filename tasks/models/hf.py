"""Models from transformers."""

from typing import Any

import transformers

from quantlib.recipes import several

from .checkpoints import Checkpoint
from .weights import read_weights


def build(kind: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """Load `kind`, an Auto class. A checkpoint that leaves some weights random is refused."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(files(checkpoint), trust_remote_code=False)
    if type(config) not in kind._model_mapping:
        raise ValueError(f"{checkpoint.name} is a {config.model_type} model, which {kind.__name__} cannot load.")
    source, weights = (None, read_weights(checkpoint.path)) if checkpoint.base else (checkpoint.path, None)
    # An Auto class itself takes no state dict.
    classes = several(kind._model_mapping[type(config)])
    chosen = next((own for own in classes if own.__name__ in (config.architectures or [])), classes[0])
    model, report = chosen.from_pretrained(
        source, config=config, state_dict=weights, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    if unset := sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"]):
        raise ValueError(f"{checkpoint.name} has no fitting weights for {unset[0]}; it was not trained for this task.")
    return model


def files(checkpoint: Checkpoint) -> str:
    """The folder with the configuration, the tokenizer and the image processor."""
    return str(checkpoint.base or checkpoint.path)


def class_names(model: Any) -> list[str]:
    return [name for _, name in sorted(model.config.id2label.items())]


def tokenizer(checkpoint: Checkpoint) -> Any:
    found = transformers.AutoTokenizer.from_pretrained(files(checkpoint), trust_remote_code=False)
    # With no vocabulary file, transformers builds one that reads every word as unknown.
    if len(found) <= len(set(found.all_special_tokens)) + 1:
        raise ValueError(f"{checkpoint.name} has no tokenizer files. Save the tokenizer beside the model.")
    return found
