"""Who is whose neighbour. Peers that see the same members agree on it without a message.

The graph is a union of rings, each of which orders the members by a hash. Such graphs are expanders, so
averages spread in about log(members) rounds, and a member that comes or goes touches only its own neighbours.
"""

import functools

from ...foundation import digest

Graph = dict[str, tuple[str, ...]]


def neighbours_at(round: int, members: tuple[str, ...], count: int, rewire_every: int, run: bytes) -> Graph:
    """Of sorted `members`. Every `rewire_every` rounds one ring is drawn again."""
    rings, turns = count // 2, max(round - 1, 0) // rewire_every
    return _graph(members, tuple((turns + ring) // rings for ring in range(rings)), run)


@functools.lru_cache(maxsize=8)  # the peers of one process mostly ask for the same
def _graph(members: tuple[str, ...], draws: tuple[int, ...], run: bytes) -> Graph:
    if len(members) <= 2 * len(draws) + 1:
        return {name: tuple(other for other in members if other != name) for name in members}
    linked: dict[str, set[str]] = {name: set() for name in members}
    for ring, draw in enumerate(draws):
        order = sorted(members, key=lambda name: digest(run, f"{ring} {draw} {name}".encode()))
        _avoid(linked, order)
        for first, second in zip(order, order[1:] + order[:1], strict=True):
            linked[first].add(second)
            linked[second].add(first)
    return {name: tuple(sorted(others)) for name, others in linked.items()}


def _avoid(linked: dict[str, set[str]], order: list[str]) -> None:
    """Reverse short runs of a ring until it repeats no link, which only a nearly full graph can prevent."""
    size = len(order)
    for place in range(size):
        first, second = order[place], order[(place + 1) % size]
        if second not in linked[first]:
            continue
        for end in range(place + 2, place + size - 1):
            if order[end % size] not in linked[first] and order[(end + 1) % size] not in linked[second]:
                places = [index % size for index in range(place + 1, end + 1)]
                for index, name in zip(places, [order[index] for index in reversed(places)], strict=True):
                    order[index] = name
                _avoid(linked, order)  # one repeat fewer, but the reversal may have moved others
                return
