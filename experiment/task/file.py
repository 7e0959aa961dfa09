"""Reading a task file, with errors that name the file, the key and the fix."""

import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from ...foundation import FedlingError, PathLike, did_you_mean
from ...models.zoo import ZOO
from .settings import parties
from .settings.task_settings import CHOICES
from .settings.zoo import ZOO_SERVER, ZOO_TRAINING
from .task import Task

MAX_TASK_CHARACTERS = 1024 * 1024
_PATH_KEYS = (("data", "train"), ("data", "test"), ("data", "public"), ("model", "custom_objects"))
_OWN_KEYS = (("training", "algorithm"), ("aggregation", "rule"))  # may be a "file.py:function"
_KEYS = {
    table.name: [key.name for key in msgspec.structs.fields(table.type)]
    for table in msgspec.structs.fields(Task)
}

TaskLike = Task | PathLike


def load_task(task: TaskLike, **changes: dict[str, Any]) -> Task:
    """Read a task file, or a folder's `task.toml`. `load_task(task, training={"seed": 1})` changes keys."""
    if isinstance(task, Task):
        return _checked(_merged(msgspec.to_builtins(task), changes), "The task", Path.cwd())
    path = Path(task)
    if path.is_dir():
        path /= "task.toml"
    return _checked(_merged(_read(path), changes), str(path), path.absolute().parent)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TASK_CHARACTERS + 1)
    except OSError as error:
        raise FedlingError(f"{path}: {error.strerror}. `fedling init DIR` writes a task file.") from None
    except UnicodeDecodeError:
        raise FedlingError(f"{path} is not UTF-8 text. A task file is TOML, saved as UTF-8.") from None
    if len(text) > MAX_TASK_CHARACTERS:
        raise FedlingError(f"{path} is over 1 MiB, so it is no task file. `fedling init DIR` writes one.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Escaped, so that curly quotes and no-break spaces show.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1][:100]
        raise FedlingError(
            f"{path} is not valid TOML: {error}, in {line!a}. "
            'Write key = 0.5 or key = "text", with plain spaces and straight quotes.'
        ) from None
    except RecursionError:
        raise FedlingError(f"{path} is nested too deeply to be a task file.") from None


def _merged(tables: dict[str, Any], changes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return tables | {name: tables.get(name, {}) | keys for name, keys in changes.items()}


def _checked(tables: dict[str, Any], where: str, folder: Path) -> Task:
    _check_names(tables, where)
    source = tables.get("model", {}).get("source")
    if not isinstance(source, str):
        raise FedlingError(f'{where} names no model. Add source = "model.keras" under [model].')
    tables = _merged(tables, {"model": {"source": _resolved_source(source, where, folder)}})
    for table, key in _PATH_KEYS:
        if isinstance(value := tables.get(table, {}).get(key), str):
            tables = _merged(tables, {table: {key: str(folder / Path(value).expanduser())}})
    for (table, key), choices in CHOICES.items():
        value = tables.get(table, {}).get(key)
        if (table, key) in _OWN_KEYS and isinstance(value, str) and ".py:" in value:
            tables = _merged(tables, {table: {key: str(folder / Path(value).expanduser())}})
        elif value is not None:
            tables = _merged(tables, {table: {key: _choice(value, choices, f"{where}: [{table}] {key}")}})
    tables = parties.resolved(tables, folder)
    source, training = tables["model"]["source"], tables.get("training", {})
    server = ZOO_SERVER.get(source, {})
    if training.get("server_optimizer") not in (None, server.get("server_optimizer")):
        server = {}
    tables["training"] = ZOO_TRAINING.get(source, {}) | server | training
    try:
        return msgspec.convert(tables, Task, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        if found := re.match(r"`\$\.(\w+)\.(\w+)", place):
            table, key = found.groups()
            where = f"{where}: [{table}] {key} = {tables[table][key]!r}"
        raise FedlingError(f"{where}: {problem.replace(' | null', '').replace('`', '')}.") from None


def _check_names(tables: dict[str, Any], where: str) -> None:
    for name, table in tables.items():
        if name not in _KEYS:
            what = f"table [{name}]" if isinstance(table, dict) else f"key {name!r} above the first table"
            raise FedlingError(f"{where}: unknown {what}. {_home_of(name) or did_you_mean(name, _KEYS)}")
        if not isinstance(table, dict):
            raise FedlingError(f"{where}: {name} is a table. Write [{name}] on a line, with its keys below.")
        for key in table:
            if key not in _KEYS[name]:
                hint = _home_of(key) or did_you_mean(key, _KEYS[name])
                raise FedlingError(f"{where}: unknown key {key!r} in [{name}]. {hint}")


def _home_of(key: str) -> str | None:
    return next((f"It belongs under [{table}]." for table, keys in _KEYS.items() if key in keys), None)


def _choice(value: Any, choices: list[Any], place: str) -> Any:
    cleaned = value.strip().lower() if isinstance(value, str) else value
    if cleaned in choices:
        return cleaned
    raise FedlingError(f"{place} cannot be {value!r}. {did_you_mean(str(value), choices)}")


def _resolved_source(source: str, where: str, folder: Path) -> str:
    if source.strip().lower() in ZOO:
        return source.strip().lower()
    if not re.search(r"[./:]", source):
        raise FedlingError(
            f'{where}: [model] source = {source!r} is not a .keras file, a "file.py:function" or a zoo '
            f"name. {did_you_mean(source, ZOO)}"
        )
    return str(folder / Path(source).expanduser())
