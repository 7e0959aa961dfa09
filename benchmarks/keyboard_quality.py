"""Measure the figures of docs/keyboard.md, on the tasks that make_tasks.py wrote into TASKS.

python benchmarks/keyboard_quality.py TASKS OUT sotu|shakespeare [--validate]

A part of the devices' text is held out, and no model trains on it. With --validate that is scored in place of
the test text, for choosing settings. Both trainings are kept in OUT, so a second call only scores and times.
"""

import argparse
import json
import shutil
import statistics
import time
from pathlib import Path

import numpy as np

from fedling.experiment import Prepared, RunFolder, Task, load_task, prepare
from fedling.federated.assets import ROOMY_BYTES, Assets
from fedling.firmware_sim import simulate
from fedling.models import Keyboard, Trainer
from fedling.models.data import read_examples
from fedling.models.data.files import data_files
from fedling.models.keyboard import Vocabulary
from fedling.models.keyboard.scoring import KeyboardScore, network_chances
from fedling.models.keyboard.trigram import Trigram
from fedling.models.keyboard.vocabulary import RESERVED
from fedling.models.optimizers import Adam

FOLDERS = {"sotu": "keyboard/data", "shakespeare": "shakespeare"}
EPOCHS = {"sotu": 10, "shakespeare": 20}  # the better on held-out text, of 10 and 18, and of 7 and 20
CENTRAL = {"batch_size": 32, "rate": 0.01, "decay": 0.1, "warmup_steps": 50}
TIMED_SUGGESTIONS = 2000


def texts(path: str | Path) -> list[str]:
    return [file.read_text("utf-8") for file in data_files(Path(path))]


def held_out(name: str, data: Path, out: Path) -> Path:
    """Split as the test text is: other addresses, or other lines of the same roles."""
    for part in ("train", "test"):
        (out / part).mkdir(parents=True, exist_ok=True)
    count = 0
    for file in data_files(data / "train"):
        if name == "sotu":
            is_held = file.name[:4] in ("1958", "1964", "1971", "1988", "1998", "2006", "2014")
            shutil.copy(file, out / ("test" if is_held else "train"))
            continue
        lines = file.read_text("utf-8").splitlines()
        parts = {"train": lines[:4], "test": []}
        for start in range(4, len(lines), 4):
            count += 1
            parts["train" if count % 25 else "test"] += lines[start : start + 4]
        for part in filter(parts.get, parts):
            (out / part / file.name).write_text("\n".join(parts[part]), "utf-8")
    return out


def writers(name: str, train: Path, test: Path) -> list[tuple[str, str]]:
    """What each has written before, and what is scored."""
    if name == "sotu":
        halves = ((text, text.index("\n", len(text) // 2)) for text in texts(test))
        return [(text[:middle], text[middle:]) for text, middle in halves]
    return [((train / file.name).read_text("utf-8"), file.read_text("utf-8")) for file in data_files(test)]


def train_centrally(task: Task, epochs: int) -> np.ndarray:
    """AdamW on shuffled batches of all devices' rows, from the same first weights."""
    size, rate, decay, warmup = CENTRAL.values()
    prepared = prepare(load_task(task, training={"batch_size": size}))
    bundle, weights, rng = prepared.export.bundle, prepared.export.weights.copy(), np.random.default_rng(0)
    rows = read_examples(Path(task.data.train), prepared.schema, bundle.signature)
    order = np.concatenate([rng.permutation(len(rows)) for _ in range(epochs)])
    batches = order[: len(order) // size * size].reshape(-1, size)
    trainer, adam, state = Trainer(bundle, ROOMY_BYTES), Adam(rate), {}
    for step, batch in enumerate(batches):
        state, change = adam.step(state, -trainer.gradients(weights, rows.take(batch), rng)[0])
        weights += min((step + 1) / warmup, 1 - step / len(batches)) * (change - rate * decay * weights)
    return weights


def score_trigram(train: list[str], test: list[str], vocabulary: Vocabulary) -> dict[str, float]:
    model, score = (
        Trigram(map(vocabulary.encode, train), RESERVED + len(vocabulary.words)),
        KeyboardScore(vocabulary),
    )
    for text in test:
        score.add(text, (chances[RESERVED:] for chances in model.chances(vocabulary.encode(text))))
    return score.shares


def score_networks(
    prepared: Prepared, run: Path, central: np.ndarray, test: list[str], people: list[tuple[str, str]]
) -> dict:
    vocabulary, training, int8 = prepared.schema.vocabulary, prepared.task.training, Keyboard(run).model
    trainer = Trainer(prepared.export.bundle, ROOMY_BYTES)
    ((length,),) = int8.input_shapes
    rng = np.random.default_rng(0)
    checkpoint, scores = RunFolder(run).resume({}), {}
    federated = checkpoint.state.model.restored(Assets(checkpoint.assets).basis).weights

    def add(label: str, text: str, weights: np.ndarray | None = None, history: str = "") -> None:
        def predict(rows: np.ndarray) -> np.ndarray:
            return (int8.predict(rows) if weights is None else trainer.predict(weights, (rows,)))[0]

        chances = network_chances(predict, length, vocabulary.encode(text), len(vocabulary.words))
        scores.setdefault(label, KeyboardScore(vocabulary)).add(text, chances, history)

    for text in test:
        add("federated, int8", text)
        add("central, float32", text, central)
    for history, text in people:
        rows = vocabulary.examples(history, length)
        batches = np.split(
            rng.permutation(len(rows)), range(training.batch_size, len(rows), training.batch_size)
        )
        tuned = trainer.fit(federated, rows, batches, training.learning_rate, rng=rng).weights
        add("writers: shared", text)
        add("writers: habits", text, None, history)
        add("writers: fine-tuned", text, tuned)
        add("writers: both", text, tuned, history)
    return {label: score.shares | {"words": score.words} for label, score in scores.items()}


def time_suggestions(run: Path, history: str, text: str) -> dict[str, float]:
    """From the text to three words, after each character, for a user with habits."""
    keyboard, times_ms = Keyboard(run), []
    keyboard.learn(history.splitlines())
    for end in range(500, 500 + TIMED_SUGGESTIONS):
        began = time.thread_time()
        keyboard.offers(text[:end])
        times_ms.append(1000 * (time.thread_time() - began))
    return {"median_ms": statistics.median(times_ms), "p99_ms": statistics.quantiles(times_ms, n=100)[-1]}


def main(tasks: Path, out: Path, name: str, validate: bool) -> None:
    data, out = (tasks / FOLDERS[name]).absolute(), (out / name).absolute()
    parts = held_out(name, data, out / "data")
    paths = {"train": parts / "train", "test": parts / "test", "public": next(data.glob("public*"))}
    test = paths["test"] if validate else data / ("test" if name == "sotu" else "test_by_role")
    task = Path(__file__).with_name(f"keyboard_{name}.toml")
    task = load_task(task, data={key: str(path) for key, path in paths.items()})

    if not ((run := out / "run") / "summary.json").exists():
        simulate(task, run, cores=1)
    if not (central := out / "central.npy").exists():
        np.save(central, train_centrally(task, EPOCHS[name]))
    prepared, train, scored = prepare(task), texts(paths["train"]), texts(test)
    every_word = Vocabulary.from_public_text(train, 2**20)
    results = {
        "trigram": score_trigram(train, scored, prepared.schema.vocabulary),
        "trigram, every word": score_trigram(train, scored, every_word)
        | {"vocabulary": len(every_word.words)},
        **score_networks(prepared, run, np.load(central), scored, writers(name, paths["train"], test)),
        "suggestion": time_suggestions(run, max(train, key=len), max(scored, key=len)),
        "model": {
            "parameters": prepared.export.bundle.parameters,
            "vocabulary": len(prepared.schema.words),
            "int8_bytes": (run / "model.int8.tflite").stat().st_size,
        },
    }
    (out / f"{'validation' if validate else 'test'}.json").write_text(json.dumps(results, indent=2))
    for label, figures in results.items():
        print(f"{label:22}", *(f"{key} {round(value, 4)}" for key, value in figures.items()), sep="  ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("name", choices=FOLDERS)
    parser.add_argument("--validate", action="store_true")
    main(**vars(parser.parse_args()))
