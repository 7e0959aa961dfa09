"""Small tables for parties. Person n's label is the sign of the sum of one column at each party."""

import numpy as np

from fedling.experiment import load_task
from fedling.firmware_sim.parties import run_in_memory, simulated_party
from fedling.parties.checkpoint import read_checkpoint

PEOPLE = 500
X = np.random.default_rng(0).normal(size=(PEOPLE, 6)).round(3)
Y = (X[:, ::2].sum(axis=1) > 0).astype(int)
HEAD = '[model]\nsource = "mlp"\nsize = 0.08\n[training]\nrounds = 4\nbatch_size = 32\nlearning_rate = 0.02\n'


def write_table(path, people, x, labels=None, spell=str):
    header = ["id", *(f"c{n}" for n in range(x.shape[1])), *([] if labels is None else ["label"])]
    people = np.random.default_rng(len(path.name)).permutation(people)
    rows = [[spell(n), *x[n], *([] if labels is None else [labels[n]])] for n in people]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in (header, *rows)))


def write_vertical(folder):
    """All hold people 20 to 399. Of the newcomers, 400 to 499, the phone company lacks the last ten."""
    folder.mkdir(exist_ok=True)
    write_table(folder / "bank.csv", range(400), X[:, :2], Y)
    write_table(folder / "new.csv", range(400, 500), X[:, :2])
    write_table(folder / "shop.csv", range(20, 500), X[:, 2:4], spell="{:05}".format)
    write_table(folder / "phone.csv", range(490), X[:, 4:], spell=" {}.0".format)
    (folder / "task.toml").write_text(
        f'{HEAD}[topology]\nkind = "vertical"\n[parties]\nhost = "bank"\npredict = "new.csv"\n'
        '[parties.tables]\nshop = "shop.csv"\nbank = "bank.csv"\nphone = "phone.csv"\n'
    )
    return folder / "task.toml"


def write_transfer(folder):
    """The shop has no label at all. Its columns are a rotation of the bank's, and they share 150 people."""
    folder.mkdir(exist_ok=True)
    write_table(folder / "bank.csv", range(400), X[:, :2], (X[:, 0] > 0).astype(int))
    write_table(folder / "shop.csv", range(250, 500), X[:, :2] @ [[0.6, -0.8], [0.8, 0.6]], [""] * PEOPLE)
    (folder / "task.toml").write_text(
        f'{HEAD}[data]\nclasses = [0, 1]\n[topology]\nkind = "transfer"\n[parties]\nhost = "bank"\n'
        '[parties.tables]\nbank = "bank.csv"\nshop = "shop.csv"\n'
    )
    return folder / "task.toml"


def parties_of(task, out, **changes):
    task = load_task(task, **changes)
    parties = [simulated_party(task, name, out) for name in task.parties.tables]
    for party in parties:
        party.folder.path.mkdir(parents=True, exist_ok=True)
    return parties


def train(task, out, route=None, on_round=None, **changes):
    """Each party's last round, without the finished files."""
    run_in_memory(parties := parties_of(task, out, **changes), on_round, route)
    return {party.name: read_checkpoint(party.folder.path).rounds[-1] for party in parties}


def weights(rounds):
    return {
        name: [part and part.weights.tobytes() for part in (own.encoder, own.head)]
        for name, own in rounds.items()
    }
