"""Fine-tune BERT on GLUE tasks, into the cache that `model=bert` reads."""

import json
import math
import shutil
from typing import Any

import xxhash
from omegaconf import DictConfig

from ..cache import FINETUNE_SETTINGS, finetuned_folder
from ..data import glue
from ..data.splits import Sample, draw


def finetune(name: str, cfg: DictConfig) -> None:
    """Skip a task already trained with these settings, and resume one that was interrupted."""
    samples = draw(glue.read_split(name, cfg.data.root, training=True), cfg.finetune.rows, cfg.seed)
    settings = {key: value for key, value in cfg.finetune.items() if key != "tasks"}
    settings |= {"rows": len(samples), "seed": cfg.seed, "length": cfg.glue.length or glue.LENGTH}
    description = json.dumps(settings | {"data": xxhash.xxh3_64_hexdigest(repr(samples).encode())}, indent=1)
    folder = finetuned_folder(name)
    if (folder / FINETUNE_SETTINGS).exists() and (folder / FINETUNE_SETTINGS).read_text() == description:
        print(f"{name}: already in {folder}")
        return
    work = folder.with_name(f"{name}.{xxhash.xxh3_64_hexdigest(description.encode())}.training")
    trainer = _trainer(glue.TASKS[name], samples, cfg, str(work))
    # The Trainer writes its state last, so a checkpoint that has one is whole.
    whole = sorted(
        (state.parent for state in work.glob("checkpoint-*/trainer_state.json")),
        key=lambda path: int(path.name.split("-")[1]),
    )
    trainer.train(resume_from_checkpoint=str(whole[-1]) if whole else None)
    trainer.model.save_pretrained(work / "final")
    trainer.processing_class.save_pretrained(work / "final")
    (work / "final" / FINETUNE_SETTINGS).write_text(description)
    if folder.exists():
        folder.rename(work / "replaced")
    (work / "final").rename(folder)
    shutil.rmtree(work)
    print(f"{name}: saved to {folder}")


def _trainer(task: glue.GlueTask, samples: list[Sample], cfg: DictConfig, work: str) -> Any:
    import torch
    import transformers
    from transformers.trainer_pt_utils import LengthGroupedSampler

    transformers.set_seed(cfg.seed)
    options = cfg.finetune
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.base)
    names = dict(enumerate(task.class_names or ("similarity",)))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.base, id2label=names, label2id={name: index for index, name in names.items()}
    )
    rows = [
        {**tokenizer(*sample.input, truncation=True, max_length=cfg.glue.length or glue.LENGTH), "label": sample.label}
        for sample in samples
    ]
    arguments = transformers.TrainingArguments(
        work,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        warmup_steps=math.ceil(0.1 * options.epochs * math.ceil(len(rows) / options.batch_size)),
        weight_decay=0.01,
        bf16=options.bfloat16,
        use_cpu=cfg.device == "cpu" or not torch.cuda.is_available(),
        save_steps=0.1,
        save_total_limit=2,
        seed=cfg.seed,
        report_to="none",
    )

    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, *args: Any) -> Any:
            sampler = LengthGroupedSampler(self.args.train_batch_size, rows, generator=torch.Generator())
            # Its random state is not saved, so a resumed run would otherwise shuffle differently.
            sampler.set_epoch = lambda _: sampler.generator.manual_seed(cfg.seed + int(self.state.epoch or 0))
            return sampler

    return Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
