"""What a model's outputs are for: classes, boxes, masks or an embedding. Each task has its own measure."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeAlias

import numpy as np

from operators.ir import Array
from rewriter.execute import detections
from rewriter.frontend.feeds import is_float
from rewriter.results.int8 import Measure

Values: TypeAlias = Mapping[str, Array]

_MAX_CLASSES = 256
_EMBEDDING_BLOCK = 64  # the usual widths of embeddings are multiples of this, and hardly any count of classes is


class Task(ABC):
    """Accumulates how far a model's answers agree with the float model's."""

    measure: ClassVar[Measure]

    def __init__(self, output: str, title: str) -> None:
        self.output, self.title = output, title

    @abstractmethod
    def add(self, want: Values, got: Values) -> None: ...

    @property
    @abstractmethod
    def agreement(self) -> float | None:
        """From 0 to 1, or None if the samples showed nothing to agree on."""

    @abstractmethod
    def importance(self, values: Values) -> dict[str, Array]:
        """Returns how much an error in each value matters. The search minimises the weighted squared error."""


def _near_a_decision(values: Array, axis: int | None) -> Array:
    """Probabilities move most where the answer is in doubt. Logits do not, so they are weighted as if they did."""
    if axis is None or not is_float(values) or _are_probabilities([values]):
        return np.ones(values.shape)
    shares = detections.softmax(values / (values.std() + 1e-9), axis)  # softer than the model's, so all samples count
    return np.asarray(np.sqrt(shares * (1 - shares)) / (values.std() + 1e-9))


class Classes(Task):
    measure = "top answer"

    def __init__(self, output: str, axis: int | None) -> None:
        """Without an `axis` of classes, the values are class indices already."""
        super().__init__(output, "class scores" if axis is not None else "classes")
        self.axis, self.equal, self.count = axis, 0, 0

    def add(self, want: Values, got: Values) -> None:
        a, b = want[self.output], got[self.output]
        same = a == b if self.axis is None else a.argmax(self.axis) == b.argmax(self.axis)
        self.equal, self.count = self.equal + int(same.sum()), self.count + same.size

    @property
    def agreement(self) -> float | None:
        return self.equal / self.count if self.count else None

    def importance(self, values: Values) -> dict[str, Array]:
        return {self.output: _near_a_decision(values[self.output], self.axis)}


class Masks(Task):
    """Intersection over union of all classes except the background, which is the most common one."""

    measure = "overlap"

    def __init__(self, output: str, axis: int | None = None, threshold: float | None = None) -> None:
        super().__init__(output, "masks")
        self.axis, self.threshold = axis, threshold
        self.wanted, self.given, self.both = np.zeros((3, _MAX_CLASSES))

    def add(self, want: Values, got: Values) -> None:
        a, b = self._labels(want[self.output]), self._labels(got[self.output])
        for counts, labels in ((self.wanted, a), (self.given, b), (self.both, a[a == b])):
            counts += np.bincount(labels.ravel().astype(int) % _MAX_CLASSES, minlength=_MAX_CLASSES)

    def _labels(self, values: Array) -> Array:
        if self.threshold is not None:
            return values > self.threshold
        return values if self.axis is None else np.asarray(values.argmax(self.axis))

    @property
    def agreement(self) -> float | None:
        objects = np.arange(_MAX_CLASSES) != (self.wanted.argmax() if self.threshold is None else 0)
        union = (self.wanted + self.given - self.both)[objects].sum()
        return float(self.both[objects].sum() / union) if union else None

    def importance(self, values: Values) -> dict[str, Array]:
        return {self.output: _near_a_decision(values[self.output], self.axis)}


class Embedding(Task):
    measure = "cosine"

    def __init__(self, output: str) -> None:
        super().__init__(output, "an embedding")
        self.total, self.count = 0.0, 0

    def add(self, want: Values, got: Values) -> None:
        a, b = (self._vectors(each) for each in (want, got))
        lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        cosines = np.where((a == b).all(1), 1, (a * b).sum(1) / np.maximum(lengths, np.finfo(float).tiny))
        self.total, self.count = self.total + float(np.nan_to_num(cosines).sum()), self.count + len(a)

    def _vectors(self, values: Values) -> Array:
        array = values[self.output].astype(float)
        return array.reshape(-1, next((size for size in array.shape[::-1] if size > 1), 1))

    @property
    def agreement(self) -> float | None:
        return self.total / self.count if self.count else None

    def importance(self, values: Values) -> dict[str, Array]:
        array = values[self.output]
        return {self.output: np.full(array.shape, 1 / (np.linalg.norm(array.astype(float)) + 1e-9))}


class Boxes(Task):
    measure = "average precision"

    def __init__(self, head: detections.Rows | detections.Queries) -> None:
        super().__init__(head.name, f"{head.style} boxes")
        self.head, self.precision = head, detections.AveragePrecision()

    def add(self, want: Values, got: Values) -> None:
        pictures = (map(detections.suppressed, *self.head.decode(each)) for each in (want, got))
        for pair in zip(*pictures, strict=True):
            self.precision.add(*pair)

    @property
    def agreement(self) -> float | None:
        return self.precision.value

    def importance(self, values: Values) -> dict[str, Array]:
        return self.head.importance(values)


def recognised(examples: Mapping[str, Sequence[Array]], picture: Sequence[int], only: str | None = None) -> list[Task]:
    """Returns the tasks that a few values of each output suggest. `only` names a task that the user says it is."""
    tasks: list[Task] = [*map(Boxes, detections.heads(examples, picture))] if only in (None, "boxes") else []
    if tasks or only == "boxes":
        return tasks
    usable = {name: values for name, values in examples.items() if all(each.size for each in values)}
    guesses = {name: _guess(name, values) for name, values in usable.items()}
    if only is None:
        return list(filter(None, guesses.values()))
    kind = {"classes": Classes, "masks": Masks, "embedding": Embedding}[only]
    agreeing = [task for task in filter(None, guesses.values()) if type(task) is kind]
    return agreeing or list(filter(None, (_forced(name, values, only) for name, values in usable.items())))


def _are_probabilities(examples: Sequence[Array]) -> bool:
    return all(each.min() >= 0 and each.max() <= 1 for each in examples)


def _guess(name: str, examples: Sequence[Array]) -> Task | None:
    shape = examples[0].shape
    is_map = len(shape) >= 3 and min(shape[-2:]) > 1
    if not is_float(examples[0]):
        return Masks(name) if is_map else Classes(name, None)
    if len(shape) < 2:
        return None
    are_probabilities = _are_probabilities(examples)
    axes = (axis for axis in (1, len(shape) - 1) if are_probabilities and shape[axis] > 1)
    classes = next((axis for axis in axes if np.allclose(examples[0].sum(axis, np.float32), 1, atol=0.01)), None)
    if shape[1] > 1 and math.prod(shape[2:]) == 1:
        has_unit_length = np.allclose(np.linalg.norm(examples[0].astype(float), axis=1), 1, atol=0.01)
        is_embedding = classes is None and (has_unit_length or shape[1] % _EMBEDDING_BLOCK == 0)
        return Embedding(name) if is_embedding else Classes(name, 1)
    if classes is not None:
        return Masks(name, classes) if len(shape) == 4 and shape[classes] <= _MAX_CLASSES else Classes(name, classes)
    if len(shape) == 3 and shape[2] % _EMBEDDING_BLOCK == 0 and not are_probabilities:
        return Embedding(name)  # one for each token
    if len(shape) != 4 or not is_map or shape[1] == 3:  # three channels are more likely an image
        return None
    if are_probabilities:
        return Masks(name, threshold=0.5)
    # Segmentation logits have both signs, and no more classes than the map's height or width.
    return Masks(name, 1) if 1 < shape[1] <= min(*shape[2:], _MAX_CLASSES) and examples[0].min() < 0 else None


def _forced(name: str, examples: Sequence[Array], task: str) -> Task | None:
    shape = examples[0].shape
    if not is_float(examples[0]) or max(shape, default=1) == 1:
        return None
    if task == "embedding":
        return Embedding(name)
    if task == "classes":
        return Classes(name, 1 if len(shape) == 4 else len(shape) - 1)
    if len(shape) == 4 and shape[1] > 1:
        return Masks(name, 1)
    return Masks(name, threshold=0.5 if _are_probabilities(examples) else 0) if len(shape) > 2 else None
