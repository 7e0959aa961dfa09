"""What a task's data gives without federation."""

from pathlib import Path

from ..experiment import TaskLike, prepare
from ..foundation import FedlingError
from ..models.data import read_examples
from ..models.keyboard import bigram_accuracy


def bigram_baseline(task: TaskLike) -> dict[str, float]:
    """Top-1 and top-3 of a back-off bigram model that is trained on all devices' text at once."""
    prepared = prepare(task)
    signature, train = prepared.export.bundle.signature, prepared.task.data.train
    if not (prepared.schema.words and prepared.test and train):
        raise FedlingError("A bigram baseline needs a keyboard task with both train and test text.")
    pooled = read_examples(Path(train), prepared.schema, signature)
    return bigram_accuracy(pooled, prepared.test, signature.targets[0].classes)
