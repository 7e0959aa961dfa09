"""SecAgg's graph: who masks with whom, and who holds whose shares.

A cohort is dealt into groups of at most 200. Within a group all mask with each other and hold each other's
shares, as in Bonawitz et al. 2017. Masks also run along a ring on which each device meets the four before and
after it, the Harary graph of Bell et al. 2020, so that no group's sum can be read apart from the others'.
"""

from dataclasses import dataclass

LEAST_SUMMED = 3
MAX_GROUP = 200
RING_REACH = 4


def least_summed(size: int) -> int:
    """The survivors that a cohort needs: up to a third may drop out."""
    return max(LEAST_SUMMED, -(-2 * size // 3))


def cohort_for(least: int) -> int:
    """The smallest whose sum holds so many, whoever drops out."""
    return max(LEAST_SUMMED, 3 * (least - 1) // 2 + 1 if least > LEAST_SUMMED else 0)


@dataclass(frozen=True)
class MaskingGraph:
    """The neighbours in a cohort, by the places 0 to `size` - 1, which the coordinator deals at random."""

    size: int

    @property
    def groups(self) -> int:
        return -(-self.size // MAX_GROUP)

    def group_of(self, place: int) -> range:
        return range(place % self.groups, self.size, self.groups)

    def neighbours_of(self, place: int) -> set[int]:
        ring = ((place + step) % self.size for step in range(-RING_REACH, RING_REACH + 1))
        return {*self.group_of(place), *ring} - {place}

    def threshold(self, group: range) -> int:
        """Dropouts fall unevenly on several groups, so each then needs only 55% of its members."""
        return least_summed(self.size) if self.groups == 1 else -(-11 * len(group) // 20)
