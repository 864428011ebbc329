"""Boxes in an image: those that are labelled, and those that a model detects."""

from dataclasses import dataclass

import numpy as np

# Category id, left, top, width, height, and whether it is a crowd. A sample's label is a tuple of these.
Annotation = tuple[int, float, float, float, float, bool]


@dataclass(frozen=True)
class Detections:
    """One image's, in any order."""

    boxes: np.ndarray  # left, top, width and height, in pixels
    scores: np.ndarray
    classes: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "Detections":
        return Detections(self.boxes[index], self.scores[index], self.classes[index])

    def as_annotations(self) -> list[Annotation]:
        pairs = zip(self.classes.tolist(), self.boxes.tolist(), strict=True)
        return [(class_, left, top, width, height, False) for class_, (left, top, width, height) in pairs]
