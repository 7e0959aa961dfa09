import pytest

from fedling.experiment import load_task
from fedling.foundation import FedlingError

MODEL = '[model]\nsource = "mlp"\n'


def load(tmp_path, text):
    (tmp_path / "task.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_task(tmp_path / "task.toml")


def test_paths_start_at_the_file_and_the_rest_has_defaults(tmp_path):
    task = load(tmp_path, '[model]\nsource = "nets/my.py:build"\n[data]\ntrain = "train"\n')
    assert (task.model.source, task.data.train) == (f"{tmp_path}/nets/my.py:build", f"{tmp_path}/train")
    assert (task.training.rounds, task.compression.preset, task.aggregation.rule) == (
        50,
        "auto",
        "clipped_mean",
    )
    assert load_task(tmp_path) == task == load_task(task)


def test_a_file_as_an_editor_or_a_person_saves_it_is_the_clean_file(tmp_path):
    clean = load(tmp_path, MODEL + '[training]\nrounds = 5\nserver_optimizer = "adam"\nlearning_rate = 1.0\n')
    saved = '\ufeff[model]\r\nsource = "MLP"\r\n\r\n[training]\r\nrounds = "5"\r\n'
    saved += 'server_optimizer = "Adam "\rlearning_rate = 1'
    assert load(tmp_path, saved) == clean


def test_the_keyboards_server_settings_go_only_with_its_optimizer(tmp_path):
    keyboard = '[model]\nsource = "keyboard"\n[training]\n'
    assert (
        load(tmp_path, keyboard + 'server_optimizer = "Adam"').training == load(tmp_path, keyboard).training
    )
    assert load(tmp_path, keyboard + 'server_optimizer = "sgd"').process().finalizer.learning_rate == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no model"),
        ("[model", r"not valid TOML.*"),
        ('[model]\nsource =\u00a0"mlp"\n', r"line 2.*source =\\xa0"),
        (b"\xff\xfe[\x00", "not UTF-8"),
        ("#" * 2_000_000, "over 1 MiB"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ('[model]\nsource = "keybord"', "Did you mean 'keyboard'"),
        ('[model]\nsource = "mine.keras"\nsize = 2', "only a model of the zoo"),
        (MODEL + "[trainig]", r"unknown table \[trainig\]. Did you mean 'training'"),
        (MODEL + "[training]\nround = 3", r"unknown key 'round' in \[training\]. Did you mean 'rounds'"),
        (MODEL + "rounds = 3", r"belongs under \[training\]"),
        ("training = 3\n" + MODEL, "training is a table"),
        (MODEL + "[training]\nrounds = 0", r"\[training\] rounds = 0: Expected int >= 1"),
        (MODEL + "[training]\nrounds = 2.5", r"rounds = 2.5: Expected int"),
        (MODEL + "[training]\nlearning_rate = nan", "learning_rate = nan"),
        (MODEL + "[training]\nserver_momentum = 0.5", "'sgd' has no server_momentum"),
        (MODEL + '[training]\nserver_optimizer = "adamw"', "Did you mean 'adam'"),
        (MODEL + '[compression]\npreset = ["auto"]', "preset cannot be"),
        (MODEL + "[privacy]\nnoise = 'local'", "do nothing without epsilon"),
        (MODEL + "[data]\ntrain = 3", r"\[data\] train = 3: Expected str"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(FedlingError, match=message) as error:
        load(tmp_path, text)
    assert str(tmp_path / "task.toml") in str(error.value)


def test_a_missing_file_says_how_to_get_one(tmp_path):
    with pytest.raises(FedlingError, match=r"No such file.*fedling init"):
        load_task(tmp_path / "nothing.toml")
