"""What detection and segmentation share: whole images in, and classes that must line up with the data's."""

from collections.abc import Sequence
from itertools import batched, groupby

from .data.images import size_of
from .data.splits import Sample
from .models.labels import LabelMap, are_placeholders, plain_name
from .task import Task

UNMATCHED = -1


class DenseTask(Task):
    def groups(self, samples: list[Sample]) -> list[list[int]]:
        """Only images of one size share a batch, since padding would make the scores depend on the batch size."""
        if self.batch_size == 1:
            return super().groups(samples)
        sizes = [size_of(sample.input) for sample in samples]
        order = sorted(range(len(samples)), key=sizes.__getitem__)
        return [list(group) for _, run in groupby(order, sizes.__getitem__) for group in batched(run, self.batch_size)]

    def match_classes(self, names: Sequence[str], conventional: Sequence[int] | None) -> list[int]:
        """The data's class for each of the model's, or UNMATCHED.

        By name if possible. `conventional` is the usual order for a model with this many classes, and serves when
        the model's names are placeholders, or mostly agree with that order.
        """
        if isinstance(self.cfg.model.labels, str):
            raise ValueError("For detection and segmentation, model.labels is a list that names each output.")
        known = {plain_name(name): index for index, name in enumerate(self.splits.class_names) if name}
        by_name = [known.get(plain_name(name), UNMATCHED) for name in names]
        if set(known.values()) <= set(by_name):
            return self._recorded(by_name, "by name")
        if conventional is not None:
            agreeing = sum(ours == usual != UNMATCHED for ours, usual in zip(by_name, conventional, strict=False))
            if 2 * agreeing > len(known) or are_placeholders(names):
                return self._recorded(conventional, "in the usual order")
        lacking = next(self.splits.class_names[index] for index in known.values() if index not in by_name)
        raise ValueError(
            f"{self.cfg.model.label} has no class named {lacking!r}, which {self.splits.name} has. "
            "If it was trained on this data, name its outputs in model.labels."
        )

    def _recorded(self, classes: Sequence[int], rule: str) -> list[int]:
        names = dict(enumerate(self.splits.class_names))
        outputs = {names[class_]: output for output, class_ in enumerate(classes) if names.get(class_)}
        self.label_map = LabelMap(outputs, rule)
        return list(classes)
