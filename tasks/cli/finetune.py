"""`make finetune`: fine-tune BERT on GLUE tasks."""

from omegaconf import DictConfig

from quantlib.recipes import several

from ..data import glue
from ..engine.finetuning import finetune
from .launching import launch
from .process import prepare_process


def finetune_all(cfg: DictConfig) -> None:
    names = [glue.task_name(name) for name in several(cfg.finetune.tasks)]
    for name in names:
        finetune(name, cfg)


if __name__ == "__main__":
    prepare_process()
    launch(finetune_all)
