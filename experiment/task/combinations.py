"""Features that cannot be used together. A task that asks for both is refused, with the reason."""

from collections.abc import Callable

import msgspec

from ...privacy.encrypted_sum import MAX_ENCRYPTED_TERMS
from ...privacy.neighbours import LEAST_SUMMED
from ...protocol.topics import is_valid_name
from .settings.aggregation import MAX_HELD_DEVICES
from .settings.parties import KINDS, MAX_PARTIES
from .settings.table import given_keys
from .settings.task_settings import TaskSettings

_USES: dict[str, Callable[[TaskSettings], object]] = {
    "buffer": lambda task: task.training.buffer,
    "wait_for": lambda task: task.training.wait_for < 1,
    "clusters": lambda task: task.training.clusters,
    "local_layers": lambda task: task.training.local_layers,
    "[data] test": lambda task: task.data.test,
    "a byte budget": lambda task: task.compression.round_budget_bytes or task.compression.day_budget_bytes,
    "dropout": lambda task: task.compression.dropout,
    'algorithm = "fedsgd"': lambda task: task.training.algorithm == "fedsgd",
    "local_epochs, proximal or partial_work": lambda task: (
        task.training.local_epochs > 1 or task.training.proximal or task.training.partial_work
    ),
    "an algorithm of your own": lambda task: ":" in task.training.algorithm,
    "groups": lambda task: task.training.groups,
    "weighting by examples": lambda task: task.training.weighting == "examples",
    'weighting = "agnostic"': lambda task: task.training.weighting == "agnostic",
    "a robust rule": lambda task: task.aggregation.is_robust,
    "drop = true": lambda task: task.aggregation.drop,
    f"over {MAX_HELD_DEVICES} devices a round": lambda task: (
        task.training.devices_per_round > MAX_HELD_DEVICES
    ),
    "[privacy]": lambda task: task.privacy.is_on,
    "secure_aggregation": lambda task: task.privacy.secure_aggregation,
    "key_holder": lambda task: task.privacy.key_holder,
    f"over {MAX_ENCRYPTED_TERMS} devices a round": lambda task: (
        task.training.devices_per_round > MAX_ENCRYPTED_TERMS
    ),
    "a hidden sum": lambda task: task.privacy.hides_updates,
    f"under {LEAST_SUMMED} devices a round": lambda task: task.training.devices_per_round < LEAST_SUMMED,
    "epsilon": lambda task: task.privacy.epsilon,
    "a rule of your own": lambda task: ":" in task.aggregation.rule,
    "importance": lambda task: task.compression.importance,
    "standardize without [data] test": lambda task: task.data.standardize and not task.data.test,
    "patience without [data] test": lambda task: task.training.patience and not task.data.test,
    'kind = "gossip"': lambda task: task.topology.kind == "gossip",
    "[gossip]": lambda task: task.gossip != type(task.gossip)(),
    "another kind than gossip": lambda task: task.topology.kind != "gossip",
    "a server optimizer, rate or schedule": lambda task: (
        (task.training.server_optimizer, task.training.server_schedule) != ("sgd", "constant")
        or task.training.server_learning_rate not in (None, 1)
        or task.training.warmup_rounds
        or task.training.server_weight_decay
    ),
    "fine_tune_epochs": lambda task: task.training.fine_tune_epochs,
    "patience": lambda task: task.training.patience,
    "deliver_every": lambda task: task.training.deliver_every is not None,
    'attack = "straggler"': lambda task: task.simulation.attack == "straggler",
    "wire = false": lambda task: not task.simulation.wire,
    "modelled devices": lambda task: task.simulation.is_modelled,
}

_CONFLICTS = {
    ("buffer", "wait_for"): "a buffered round ends when its buffer is full",
    ("buffer", "clusters"): "a buffer feeds one model",
    ("buffer", "a byte budget"): "a device's work then spans rounds",
    ("buffer", "dropout"): "a late update would be to an earlier sub-model",
    ("buffer", "an algorithm of your own"): "a late answer may be to other work",
    ("buffer", "wire = false"): "without messages no device is late",
    ("clusters", "[data] test"): "no one model is to be tested. Use holdout",
    ("local_layers", "[data] test"): "the coordinator never has those layers. Use holdout",
    ("local_layers", "dropout"): "the devices' own layers would meet missing units",
    ('algorithm = "fedsgd"', "local_epochs, proximal or partial_work"): "FedSGD takes exactly one step",
    ("groups", "weighting by examples"): 'only weighting = "agnostic" has groups',
    (
        "a robust rule",
        'weighting = "agnostic"',
    ): "it leaves out the unusual devices that those weights favour",
    ("a robust rule", f"over {MAX_HELD_DEVICES} devices a round"): "it holds all of a round's updates",
    **{
        (feature, "[privacy]"): "it needs to see each device's own result"
        for feature in (
            "a robust rule",
            "a rule of your own",
            "drop = true",
            'weighting = "agnostic"',
            "clusters",
        )
    },
    ("buffer", "[privacy]"): "a private sum is over one cohort with one model",
    ("a byte budget", "[privacy]"): "a cohort shares one model and one size of update",
    ("dropout", "[privacy]"): "a cohort's shared rotation is of the whole model",
    ("importance", "[privacy]"): "a cohort's shared rotation chooses what is sent",
    ('kind = "gossip"', "[privacy]"): "peers send each other whole models",
    **{
        ('kind = "gossip"', feature): "that is a coordinator's work"
        for feature in (
            "buffer",
            "wait_for",
            "clusters",
            "a byte budget",
            "dropout",
            "an algorithm of your own",
            'weighting = "agnostic"',
            "drop = true",
            "patience",
            "deliver_every",
        )
    },
    ('kind = "gossip"', "a server optimizer, rate or schedule"): (
        'there is no server. For a keyboard, set server_optimizer = "sgd"'
    ),
    ('kind = "gossip"', "local_layers"): "peers average whole models",
    ('kind = "gossip"', "fine_tune_epochs"): "a peer's model is its own already. Set closing_rounds = 0",
    ('kind = "gossip"', "importance"): "peers code models, not updates",
    ('kind = "gossip"', "wire = false"): "peers know each other only by messages",
    ('kind = "gossip"', "modelled devices"): "those model a coordinator's devices. See [gossip] lost_peers",
    ('kind = "gossip"', 'attack = "straggler"'): "it needs modelled devices",
    (
        "[gossip]",
        "another kind than gossip",
    ): 'its keys would do nothing. Set kind = "gossip" under [topology]',
    ("key_holder", "secure_aggregation"): "they are two ways to hide the same sum",
    ("key_holder", f"over {MAX_ENCRYPTED_TERMS} devices a round"): "so many ciphertexts cannot be added",
    ("a hidden sum", f"under {LEAST_SUMMED} devices a round"): "a sum of so few hides nothing",
    ("epsilon", "wait_for"): "a fast device would then displace another",
    ("epsilon", "local_layers"): "a device must carry nothing from round to round",
    ("epsilon", "an algorithm of your own"): "its sums have no known bound",
    ("epsilon", "standardize without [data] test"): (
        "features have no known bound, so their scale must come from the test file"
    ),
    ("epsilon", "patience without [data] test"): "each evaluation on the devices would spend budget",
    ("wire = false", "modelled devices"): "those act on messages",
    ("wire = false", "a byte budget"): "a budget counts messages",
}

# Every key of the other tables that parties heed. Any other is refused, so that none is silently dropped.
_PARTIES_HEED = {
    "model": ("source", "size", "outputs", "custom_objects"),
    "data": ("label", "classes", "decimal", "standardize", "holdout"),
    "training": ("rounds", "batch_size", "learning_rate", "schedule", "seed"),
    "compression": ("preset", "coarseness"),
    "topology": ("kind",),
    "simulation": ("lost_messages", "crashes"),
}
_WHY_NOT = {
    "data": "each party reads one table, named in [parties.tables]",
    "privacy": "that hides one update in a sum of many, and parties exchange values for single rows",
    "aggregation": "every party is needed, so none can be outvoted",
}
_ONLY_FOR = {"label_noise": "vertical", "predict": "vertical", "alignment": "transfer"}


def check_combinations(task: TaskSettings) -> None:
    _check_parties(task)
    for (first, second), reason in _CONFLICTS.items():
        if _USES[first](task) and _USES[second](task):
            raise ValueError(f"{first} cannot be used with {second}, as {reason}")
    if task.simulation.speed_range > 1 and not task.simulation.hardware:
        raise ValueError("speed_range slows down [simulation] hardware, so name some")


def _check_parties(task: TaskSettings) -> None:
    """Raise ValueError for what parties cannot do, and for their keys in another kind of task."""
    kind, parties = task.topology.kind, task.parties
    for key in given_keys(parties):
        if kind not in KINDS or _ONLY_FOR.get(key, kind) != kind:
            kinds = '" or "'.join([_ONLY_FOR[key]] if key in _ONLY_FOR else KINDS)
            raise ValueError(f'[parties] {key} belongs to [topology] kind = "{kinds}"')
    if kind not in KINDS:
        return
    for table in (field.name for field in msgspec.structs.fields(task) if field.name != "parties"):
        for key in given_keys(getattr(task, table)):
            if key not in _PARTIES_HEED.get(table, ()):
                why = _WHY_NOT.get(table, "it is for a fleet of devices that share one model")
                raise ValueError(f'[{table}] {key} cannot be used with kind = "{kind}", as {why}')
    if not 2 <= len(parties.tables) <= MAX_PARTIES:
        raise ValueError(f'[parties.tables] must list 2 to {MAX_PARTIES} parties, as in bank = "bank.csv"')
    for name in parties.tables:
        if not is_valid_name(name) or name[0] in "@." or "/" in name:
            raise ValueError(
                f"{name[:80]!r} cannot name a party. Use up to 64 printable characters without '/', "
                "the first of them not '@' or '.'"
            )
    if parties.host not in parties.tables:
        who = "holds the labels" if kind == "vertical" else "averages the shared part"
        raise ValueError(f"[parties] host must name the party that {who}: {', '.join(parties.tables)}")
