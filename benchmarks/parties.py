"""Vertical and transfer learning on the UCI credit data, against pooled and solo training.

    python benchmarks/parties.py default_of_credit_card_clients.csv --out runs/parties

The same 6,000 people are the test set for every seed. With --validate they are dropped, and 6,000 others
take their place; the defaults were chosen that way.
"""

import argparse
import csv
import json
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedling.experiment import load_task
from fedling.firmware_sim import simulate
from fedling.models import TfliteModel
from fedling.parties.vertical import EncoderRound

HEAD = f"{Path(__file__).parent.parent.absolute()}/examples/vertical/model.py:head"
# Columns X1 to X23, from 0: the limit and demographics, repayment status, bills and payments.
VERTICAL = {"bank": range(5), "bureau": range(5, 11), "cards": range(11, 23)}
TRANSFER = {"few": [*range(5), *range(11, 23)], "many": range(5, 11)}
TEST_PEOPLE, FEW_LABELS, SHARED_PEOPLE, KNOWN_PEOPLE = 6000, 100, 1000, 100


class Credit:
    def __init__(self, path: Path, validate: bool) -> None:
        table = np.loadtxt(path, delimiter=",", skiprows=1)
        self.x, self.y = table[:, 1:-1].astype(np.float32), table[:, -1].astype(int)
        order = np.random.default_rng(2009).permutation(len(table))[TEST_PEOPLE * validate :]
        self.test, self.rest = order[:TEST_PEOPLE], order[TEST_PEOPLE:]

    def write(
        self, path: Path, people: np.ndarray, columns: Any, labelled: Any = None, digits: int = 1
    ) -> str:
        has_label = np.isin(people, labelled if labelled is not None else ())
        with path.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["id", *(f"X{n + 1}" for n in columns), *(["Y"] if labelled is not None else [])])
            for person, known in zip(people, has_label, strict=True):
                label = [] if labelled is None else [self.y[person] if known else ""]
                table.writerow([f"{person:0{digits}}", *self.x[person, columns].astype(int), *label])
        return str(path.absolute())

    def auc(self, scores: Any) -> float:
        return float(roc_auc_score(self.y[self.test], np.ravel(scores)))

    def score(self, model: Any, people: np.ndarray, columns: Any) -> float:
        model.fit(self.x[people][:, columns], self.y[people])
        return self.auc(model.predict_proba(self.x[self.test][:, columns])[:, 1])


def run(folder: Path, name: str, kind: str, parties: dict, seed: int, **changes: dict) -> tuple[Path, Any]:
    (folder / "task.toml").write_text(f"[model]\nsource = {json.dumps(HEAD)}\n[topology]\nkind = '{kind}'\n")
    changes = changes | {
        "parties": parties | changes.get("parties", {}),
        "training": {"seed": seed} | changes.get("training", {}),
    }
    shutil.rmtree(out := folder / name, ignore_errors=True)
    return out, simulate(load_task(folder, data={"label": "Y", "holdout": 0}, **changes), out)


def in_keras(credit: Credit, people: np.ndarray, groups: list, seed: int) -> float:
    """The same layers on one machine, with the true labels."""
    import keras

    keras.utils.set_random_seed(seed)
    x = StandardScaler().fit(credit.x[people]).transform(credit.x)
    inputs = [keras.Input((len(columns),)) for columns in groups]
    embeddings = [keras.layers.Dense(4)(keras.layers.Dense(64, "relu")(own)) for own in inputs]
    hidden = keras.layers.Dense(32, "relu")(keras.layers.Concatenate()(embeddings))
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    rate = keras.optimizers.schedules.CosineDecay(0.005, 20 * -(-len(people) // 256))
    model.compile(keras.optimizers.Adam(rate), "binary_crossentropy", steps_per_execution=32)
    model.fit([x[people][:, columns] for columns in groups], credit.y[people], 256, 20, verbose=0)
    return credit.auc(model([x[credit.test][:, columns] for columns in groups]))


def boosted(seed: int) -> Any:
    return HistGradientBoostingClassifier(
        learning_rate=0.05, max_iter=500, early_stopping=True, random_state=seed
    )


def vertical_tables(credit: Credit, folder: Path, seed: int) -> tuple[dict, np.ndarray, np.ndarray]:
    """Each party lacks a twentieth of the people, and pads their ids to its own length."""
    rng = np.random.default_rng(seed)
    held = {name: credit.rest[rng.random(len(credit.rest)) < 0.95] for name in VERTICAL}
    tables = {"bank": credit.write(folder / "bank.csv", held["bank"], VERTICAL["bank"], held["bank"])}
    for digits, name in enumerate(("bureau", "cards"), 6):
        people = rng.permutation(np.concatenate([held[name], credit.test]))
        tables[name] = credit.write(folder / f"{name}.csv", people, VERTICAL[name], digits=digits)
    predict = credit.write(folder / "new.csv", credit.test, VERTICAL["bank"])
    shared = np.intersect1d(np.intersect1d(held["bank"], held["bureau"]), held["cards"])
    return {"host": "bank", "tables": tables, "predict": predict}, held["bank"], shared


def vertical_run(credit: Credit, folder: Path, name: str, parties: dict, seed: int, **changes: dict) -> dict:
    received: dict[int, list] = defaultdict(list)  # by person, the gradients that the cards party got
    descend = EncoderRound.descend

    def listening(self: Any, gradient: np.ndarray, rate: float) -> None:
        if self._party.name == "cards":
            rows = self._kept.shared[self._batches[self._awaiting]]
            for row, own in zip(rows, gradient, strict=True):
                received[int(self._party.people.keys[row])].append(own)
        descend(self, gradient, rate)

    with mock.patch.object(EncoderRound, "descend", listening):
        out, summary = run(folder, name, "vertical", parties, seed, **changes)
    gradients, labels = np.array([np.concatenate(own) for own in received.values()]), credit.y[list(received)]
    guesser = RandomForestRegressor(max_features="sqrt", random_state=seed).fit(
        gradients[:KNOWN_PEOPLE], labels[:KNOWN_PEOPLE]
    )
    history = [json.loads(line)["bytes"] for line in (out / "history.jsonl").read_text().splitlines()]
    x = credit.x[credit.test][:, VERTICAL["bureau"]]
    (seen,) = TfliteModel(out / "parties/bureau/encoder.tflite").predict(x)
    inverse = RandomForestRegressor(random_state=seed).fit(seen[:KNOWN_PEOPLE], x[:KNOWN_PEOPLE])
    return {
        "AUC": credit.auc(np.loadtxt(out / "predictions.csv", delimiter=",", skiprows=1, usecols=1)),
        "kB a round": (sum(history[-1].values()) - sum(history[-2].values())) / 1e3,
        "MB in all": summary.bytes.total / 1e6,
        "labels from gradients, AUC": roc_auc_score(
            labels[KNOWN_PEOPLE:], guesser.predict(gradients[KNOWN_PEOPLE:])
        ),
        "bureau's columns from activations, R2": r2_score(
            x[KNOWN_PEOPLE:], inverse.predict(seen[KNOWN_PEOPLE:])
        ),
    }


def vertical(credit: Credit, folder: Path, seed: int) -> dict[str, dict]:
    parties, own, shared = vertical_tables(credit, folder, seed)
    plain = parties | {"label_noise": 0}
    return {
        "vertical": vertical_run(credit, folder, "default", parties, seed),
        "vertical, no label noise": vertical_run(credit, folder, "true", plain, seed),
        "vertical, no label noise, float32": vertical_run(
            credit, folder, "float32", plain, seed, compression={"preset": "none"}
        ),
        "pooled, Keras": {"AUC": in_keras(credit, shared, list(VERTICAL.values()), seed)},
        "pooled, boosted trees": {"AUC": credit.score(boosted(seed), shared, range(23))},
        "bank alone, Keras": {"AUC": in_keras(credit, own, [VERTICAL["bank"]], seed)},
        "bank alone, boosted trees": {"AUC": credit.score(boosted(seed), own, VERTICAL["bank"])},
    }


def transfer_tables(credit: Credit, folder: Path, seed: int) -> tuple[dict, np.ndarray]:
    """Nobody has a label for the shared people."""
    cuts = [FEW_LABELS, FEW_LABELS + SHARED_PEOPLE]
    few, shared, many = np.split(np.random.default_rng(seed).permutation(credit.rest), cuts)
    tables = {
        name: credit.write(folder / f"{name}.csv", np.concatenate([own, shared]), TRANSFER[name], own)
        for name, own in (("few", few), ("many", many))
    }
    return {"host": "few", "tables": tables}, few


def transfer_run(credit: Credit, folder: Path, name: str, parties: dict, seed: int, **changes: dict) -> dict:
    out, summary = run(folder, name, "transfer", parties, seed, **changes)
    (scores,) = TfliteModel(out / "model.tflite").predict(credit.x[credit.test][:, TRANSFER["few"]])
    return {"AUC": credit.auc(scores), "MB in all": summary.bytes.total / 1e6}


def transfer(credit: Credit, folder: Path, seed: int) -> dict[str, dict]:
    parties, few = transfer_tables(credit, folder, seed)
    logistic = LogisticRegressionCV(
        scoring="neg_log_loss", l1_ratios=(0,), max_iter=2000, use_legacy_attributes=False
    )
    columns = TRANSFER["few"]
    return {
        "transfer": transfer_run(credit, folder, "transfer", parties, seed),
        "transfer, no alignment": transfer_run(credit, folder, "apart", parties | {"alignment": 0}, seed),
        "solo, Keras": {"AUC": in_keras(credit, few, [columns], seed)},
        "solo, logistic regression": {
            "AUC": credit.score(make_pipeline(StandardScaler(), logistic), few, columns)
        },
        "solo with every label, Keras": {"AUC": in_keras(credit, credit.rest, [columns], seed)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="Finished trials in it are not run again.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validate", action="store_true")
    options = parser.parse_args()
    credit = Credit(options.data, options.validate)
    for trial in (vertical, transfer):
        results = []
        for seed in range(options.seeds):
            folder = options.out / f"{trial.__name__}-{seed}{'-validation' * options.validate}"
            folder.mkdir(parents=True, exist_ok=True)
            if not (file := folder / "results.json").exists():
                file.write_text(json.dumps(trial(credit, folder, seed)))
            results.append(json.loads(file.read_text()))
        for method, figures in results[0].items():
            for figure in figures:
                values = [result[method][figure] for result in results]
                print(f"{method}: {figure} {np.mean(values):.4f} ({', '.join(f'{v:.4f}' for v in values)})")


if __name__ == "__main__":
    main()
