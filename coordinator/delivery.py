"""Handing a model to the devices that lack it, for their applications. None of them need answer."""

from ..federated import Upload
from ..quantization import Float32Codec
from .rounds import wait_for_devices
from .sampling import MAX_SURVEY
from .transport import Query, Request, Transport

Offer = tuple[str, bytes, int]  # a device, the model that it held, and how often it had connected


async def deliver(transport: Transport, query: Query, earlier: set[Offer] | None = None) -> None:
    """Offer the model once to each device that is online, in turns.

    A coordinator that only stays for newcomers gives its `earlier` offers, and new ones are added to them.
    """
    offered, is_first = (set[Offer](), True) if earlier is None else (earlier, False)
    to_all = is_first and query.assets.preprocessing.personal  # each fine-tunes its own copy
    order = query.aggregation.order(query.task.training.seed, Upload(Float32Codec()))
    wanted = query.assets.digests, query.aggregation.model.digest
    while True:
        names = await wait_for_devices(transport, query, int(is_first))
        unasked = set(names) - {name for name, *_ in offered} if to_all else ()
        # A budget's short patch changes what a device holds, and so earns it another turn.
        offers = [
            (name, member.model, member.connections)
            for name in names
            if (member := transport.members.get(name))
            and ((member.assets, member.model) != wanted or name in unasked)
        ]
        if not (turn := [offer for offer in offers if offer not in offered][:MAX_SURVEY]):
            return
        offered.update(turn)
        await transport.exchange(Request(query, [name for name, *_ in turn], order, lambda *_: None))
