"""One party's table and models. All bad input is found here, before it connects."""

import ast
import dataclasses
import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from ..experiment import RunFolder, Task
from ..foundation import FedlingError, digest
from ..models.bundle import Export
from ..models.data import Scaling, feature_moments, peek, resolve_schema, scaling_from
from ..models.data.people import Columns, People, find_columns, read_people
from ..models.data.spelling import label_key, name_key
from ..models.examples import Examples, InputSpec, Signature
from ..models.keras_export import PLAIN_ENCODER, ModelSource, export_source
from ..models.split_trainer import SplitTrainer
from .checkpoint import ModelPart, ModelParts, PartyCheckpoint, PartyRound, read_checkpoint

log = logging.getLogger(__name__)

TABLE = "the table"  # the one part of a fingerprint that may change once training is over
CLASSES = "[data] classes"
_NAMES = "[parties.tables] names"
_AGREED = {
    "topology": ("kind",),
    "parties": ("host", "width", "exact_ids", "alignment"),
    "training": ("batch_size", "seed"),
    "compression": ("preset", "coarseness"),
}
_OWN = {
    "parties": ("label_noise",),
    "training": ("learning_rate", "schedule"),
    "data": ("holdout", "standardize"),
}


def simulated_secret(seed: int, name: str) -> bytes:
    """Anyone who has the task can work it out."""
    return hashlib.sha256(f"{seed} {name}".encode()).digest()


def _is_simulated(kept: PartyCheckpoint) -> bool:
    """By the seed and the names that it was made with, since the task's may have changed."""
    seed, names = int(kept.fingerprint["[training] seed"]), ast.literal_eval(kept.fingerprint[_NAMES])
    return any(kept.secret == simulated_secret(seed, name) for name in names)


@dataclasses.dataclass(frozen=True)
class Network:
    """An encoder or a head, as exported."""

    source: ModelSource
    export: Export
    trainer: SplitTrainer

    @classmethod
    def of(cls, source: ModelSource, batch_size: int) -> "Network":
        export = export_source(source, batch_size)
        return cls(source, export, SplitTrainer(export.bundle))

    @property
    def digest(self) -> str:
        return digest(self.export.bundle.to_bytes(), self.export.weights).hex()


class Party:
    """One organisation's table, its share of the model and its folder."""

    def __init__(
        self, task: Task, name: str, folder: Path, data: Path | None = None, secret: bytes | None = None
    ) -> None:
        """`data` replaces the task's table. Only a simulation, to be repeatable, gives the `secret`."""
        self.task, self.name, self.folder = task, name, RunFolder(folder)
        self.is_host, self.is_vertical = name == task.parties.host, task.topology.kind == "vertical"
        self.others = [other for other in task.parties.tables if other != name]
        kept, table = read_checkpoint(folder), task.parties.table(name)
        if kept and not secret and _is_simulated(kept):
            raise FedlingError(
                f"{folder} holds a simulation, whose secrets follow from the task's seed. Others could "
                "work out its label noise and its encoder's first weights. Give a real party a new folder."
            )
        self.secret = kept.secret if kept else secret or os.urandom(32)
        has_head, self._id = self.is_host or not self.is_vertical, table.id or task.parties.id
        self.columns = find_columns(
            data or Path(table.file), self._id, table.features, table.ignore, task.data, labels=has_head
        )
        if not self.columns.features and not (self.is_host and self.is_vertical):
            raise FedlingError(f"{self.columns.header.path} has no column for {name!r} to learn from.")
        newcomers = self._find_newcomers()
        self.encoder = self._encoder(table.encoder) if self.columns.features else None
        self.head = self._head() if has_head else None
        self.people = self._read(self.columns, self.head)
        self.newcomers = newcomers and self._read(newcomers, None)  # the people to predict
        self.scaling, self.classes = self._scaling(), self._classes()
        self.terms = self._terms()
        self.fingerprint = (
            self.terms
            | self._keys(_OWN)
            | {
                "the columns": digest("\0".join(map(name_key, self.columns.features)).encode()).hex(),
                "the encoder": self.encoder.digest if self.encoder else "",
                "the model": self.head.digest if self.head else "",
                TABLE: self.people.digest,
            }
        )
        if kept and kept.round:
            self.check_resumes(kept, trains=self.is_host and kept.round < task.training.rounds)
            self.scaling, self.classes = kept.scaling, kept.classes or self.classes
        self.x = self.scaled(self.people)

    def check_resumes(self, kept: PartyCheckpoint, *, trains: bool) -> None:
        changed = [
            key for key, value in self.fingerprint.items() if kept.fingerprint.get(key, value) != value
        ]
        if changed := [key for key in changed if trains or key != TABLE]:
            raise FedlingError(
                f"The folder of {self.name!r} holds a run of another task: {', '.join(changed)} changed. "
                "Undo the change to resume it, or give every party a new folder."
            )

    def begin(self, run: bytes, shared: np.ndarray, training: int) -> PartyCheckpoint:
        """Round 0, with these rows as the shared people."""
        encoder, head = self._first_weights(), self.head and ModelPart(self.head.export.weights)
        has_decoy = self.is_host and self.is_vertical and self.task.parties.label_noise > 0
        start = PartyRound(
            encoder=encoder, head=head, decoy=ModelParts(encoder=encoder, head=head) if has_decoy else None
        )
        return PartyCheckpoint(
            run=run,
            secret=self.secret,
            fingerprint=self.fingerprint,
            scaling=self.scaling,
            classes=self.classes,
            shared=shared,
            training=training,
            rounds=(start,),
        )

    def scaled(self, people: People) -> np.ndarray:
        return self.scaling.scaled((people.x,))[0]

    def rng(self, *place: object) -> np.random.Generator:
        """Known to this party alone, and the same when a round is done again."""
        return np.random.default_rng(int.from_bytes(self._hash(repr(place), 32)))

    def lots(self, purpose: str, keys: Sequence[str]) -> np.ndarray:
        """A secret number from 0 to 1 for each person, which does not depend on the rest of the table."""
        hashes = b"".join(self._hash(f"{purpose}\0{key}", 8) for key in keys)
        return (np.frombuffer(hashes, "<u8") >> np.uint64(11)) / 2.0**53

    def model_hash(self, parts: ModelParts) -> bytes:
        """Keyed, since the ledger's head goes to the others, and these weights follow the true labels."""
        return self._hash(digest(*(part.weights for part in (parts.encoder, parts.head) if part)).hex(), 8)

    def _hash(self, text: str, size: int) -> bytes:
        return hashlib.blake2b(text.encode(), digest_size=size, key=self.secret).digest()

    def _encoder(self, given: str | None) -> Network:
        task, shape = self.task, (len(self.columns.features),)
        source = ModelSource(
            given or PLAIN_ENCODER,
            input_shapes=(shape,),
            outputs=task.parties.width,
            seed=int(self.rng("seed").integers(2**31)) if given and ".py:" in given else 0,
            custom_objects=task.model.custom_objects if given else None,
            part="encoder",
        )
        return Network.of(source, task.training.batch_size)

    def _first_weights(self) -> ModelPart | None:
        """Whoever knew them could solve the first activations for the columns."""
        if self.encoder is None:
            return None
        weights, rng = self.encoder.export.weights.copy(), self.rng("weights")
        if self.encoder.source.source == PLAIN_ENCODER:  # exported once, under one seed
            for tensor in self.encoder.export.bundle.split(weights):
                tensor[...] = rng.uniform(-1, 1, tensor.shape) * np.abs(tensor).max()
        return ModelPart(weights)

    def _head(self) -> Network:
        task, model = self.task, self.task.model
        encoders = len(self.others) + bool(self.encoder) if self.is_vertical else 1
        source = ModelSource(
            model.source,
            model.size,
            ((encoders * task.parties.width,),),
            model.outputs,
            task.training.seed,
            model.custom_objects,
            "head",
        )
        if source.kind == "zoo" and not model.outputs:
            source = dataclasses.replace(source, outputs=peek(self.columns.settings(task.data)).outputs)
        head = Network.of(source, task.training.batch_size)
        if len(head.export.bundle.signature.targets) != 1:
            raise FedlingError(f"{model.source} must be compiled with a loss for its output.")
        return head

    def _find_newcomers(self) -> Columns | None:
        if not (self.is_host and self.task.parties.predict):
            return None
        features = self.columns.features
        return find_columns(
            Path(self.task.parties.predict), self._id, features, None, self.task.data, labels=False
        )

    def _read(self, columns: Columns, head: Network | None) -> People:
        spec = self.encoder and self.encoder.export.bundle.signature.inputs[0]
        signature = head and head.export.bundle.signature
        people = read_people(columns, self.task.data, self.task.parties.exact_ids, spec, signature)
        if people.repeats:
            log.info(
                "%s: %d rows repeat an earlier one, and count once.", columns.header.path, people.repeats
            )
        if head and self.is_vertical and not people.labelled.any():
            raise FedlingError(
                f"{columns.header.path} has no labels, and [parties] host names who holds them."
            )
        return people

    def _scaling(self) -> Scaling:
        if not (self.encoder and self.task.data.standardize):
            return Scaling((None,))
        signature = self.encoder.export.bundle.signature
        return scaling_from(feature_moments(Examples((self.people.x,), ()), signature), signature)

    def _classes(self) -> tuple[str, ...]:
        """Without labels they are those that the task lists. Class numbers need no list."""
        if not self.head or self.people.labelled.any():
            return self.people.classes
        inputs, targets = (InputSpec(self._id, (1,), "float32"),), self.head.export.bundle.signature.targets
        return resolve_schema(self.columns.settings(self.task.data), Signature(inputs, targets)).classes

    def _terms(self) -> dict[str, str]:
        terms = self._keys(_AGREED) | {_NAMES: repr(list(self.task.parties.tables))}
        if self.head and not self.is_vertical:
            terms["the shapes of [model]"] = repr(
                [tensor.shape for tensor in self.head.export.bundle.tensors]
            )
            # Members are compared with the host alone, so a host without labels must state these too.
            terms[CLASSES] = repr(list(map(label_key, self.classes)))
            if len(self.columns.label) > 1:  # a column for each output
                terms["[data] label"] = repr(list(map(name_key, self.columns.label)))
        return terms

    def _keys(self, tables: dict[str, tuple[str, ...]]) -> dict[str, str]:
        return {
            f"[{table}] {key}": msgspec.json.encode(getattr(getattr(self.task, table), key)).decode()
            for table, keys in tables.items()
            for key in keys
        }
