"""Models from transformers."""

import json
from dataclasses import replace
from typing import Any

import jinja2
import transformers
from torch import Tensor, nn

from quantlib.recipes import several

from ..data.splits import Chat, Sample, Splits
from ..errors import first_line
from .checkpoints import Checkpoint
from .weights import is_old_format, read_weights

_NO_LIMIT = 10**9  # a tokenizer that states none has a larger one


def config_of(checkpoint: Checkpoint) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoConfig.from_pretrained(files(checkpoint), trust_remote_code=False)


def build(kind: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """Load `kind`, an Auto class, or else the checkpoint's own. One that leaves weights random is refused."""
    config = config_of(checkpoint)
    weights = _state_dict(checkpoint)
    source = checkpoint.path if weights is None else None
    model, report = class_for(kind, config, checkpoint).from_pretrained(
        source, config=config, state_dict=weights, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    unset = sorted(report["missing_keys"]) + sorted(several(entry)[0] for entry in report["mismatched_keys"])
    if kind is None and unset and all(key.startswith("pooler.") for key in unset):
        model.pooler = None  # embedding models are often saved without it
    elif unset:
        raise ValueError(f"{checkpoint.name} has no fitting weights for {unset[0]}; it was not trained for this task.")
    return model


def _state_dict(checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    """The weights, where transformers cannot load them itself."""
    if checkpoint.base is not None:
        return read_weights(checkpoint.path)
    pickled = checkpoint.path / "pytorch_model.bin"
    is_the_only_file = pickled.is_file() and not any(checkpoint.path.glob("*.safetensors"))
    return read_weights(pickled) if is_the_only_file and is_old_format(pickled) else None


def class_for(kind: Any, config: Any, checkpoint: Checkpoint) -> Any:
    """An Auto class itself takes no state dict."""
    saved_from = config.architectures or []
    if kind is None and saved_from and hasattr(transformers, saved_from[0]):
        return getattr(transformers, saved_from[0])
    kind = kind or transformers.AutoModel
    if type(config) not in kind._model_mapping:
        raise ValueError(f"{checkpoint.name} is a {config.model_type} model, which {kind.__name__} cannot load.")
    classes = several(kind._model_mapping[type(config)])
    return next((own for own in classes if own.__name__ in saved_from), classes[0])


def files(checkpoint: Checkpoint) -> str:
    """The folder with the configuration, the tokenizer and the image processor."""
    return str(checkpoint.base or checkpoint.path)


def image_processor(checkpoint: Checkpoint) -> Any:
    return transformers.AutoImageProcessor.from_pretrained(files(checkpoint), trust_remote_code=False)


def class_names(model: Any) -> list[str]:
    return [name for _, name in sorted(model.config.id2label.items())]


def tokenizer(checkpoint: Checkpoint) -> Any:
    found = transformers.AutoTokenizer.from_pretrained(files(checkpoint), trust_remote_code=False)
    # With no vocabulary file, transformers builds one that reads every word as unknown.
    if len(found) <= len(set(found.all_special_tokens)) + 1:
        raise ValueError(f"{checkpoint.name} has no tokenizer files. Save the tokenizer beside the model.")
    return found


def longest_text(model: Any, tokenizer: Any) -> int | None:
    """The most tokens that the model takes, or None if it has no limit."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    for name, module in model.named_modules():
        # RoBERTa and its kin number their positions from just after the padding token.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            positions = module.num_embeddings - module.padding_idx - 1
    limits = [limit for limit in (positions, tokenizer.model_max_length) if 0 < limit < _NO_LIMIT]
    return min(limits, default=None)


def with_chats_rendered(splits: Splits, tokenizer: Any) -> Splits:
    """Each conversation as the model's chat template writes it."""

    def text_of(text: Any) -> Any:
        if not isinstance(text, Chat):
            return text
        if not tokenizer.chat_template:
            raise ValueError("The data holds chats (`messages`), but this model's tokenizer has no chat template.")
        try:
            return Chat("".join(tokenizer.apply_chat_template(own, tokenize=False) for own in json.loads(text)))
        except jinja2.TemplateError as error:
            raise ValueError(f"The model's chat template refuses a conversation: {first_line(error)}") from error

    def rendered(sample: Sample) -> Sample:
        texts = sample.input
        return replace(sample, input=tuple(map(text_of, texts)) if isinstance(texts, tuple) else text_of(texts))

    calibration, evaluation = ([*map(rendered, own)] for own in (splits.calibration, splits.evaluation))
    return replace(splits, calibration=calibration, evaluation=evaluation)
