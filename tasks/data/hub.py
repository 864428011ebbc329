"""Data sets on the Hugging Face hub."""

from typing import Any

from ..errors import Unavailable


def from_hub(name: str, *args: Any, **options: Any) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, *args, **options)
    except OSError as error:
        raise Unavailable(f"Cannot read {name} from the Hugging Face hub ({type(error).__name__}).") from error
