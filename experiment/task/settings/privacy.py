"""[privacy]: what the coordinator, and whoever gets the model, may learn."""

from typing import Annotated, cast, get_args

from msgspec import Meta

from ....federated.private.dp_mean import Noise
from .table import Table

CHOICES = {("privacy", "noise"): list(get_args(Noise))}
DEFAULT_DELTA = 1e-6


class PrivacySettings(Table, frozen=True, kw_only=True):
    """The [privacy] table: secure aggregation (SecAgg), encrypted sums and differential privacy."""

    secure_aggregation: bool = False
    key_holder: str | None = None
    epsilon: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    delta: Annotated[float, Meta(ge=1e-12, le=0.1)] = DEFAULT_DELTA
    noise: str | None = None
    clip: Annotated[float, Meta(ge=1e-12, le=1e12)] | None = None

    def __post_init__(self) -> None:
        if self.epsilon is None and (self.noise or self.clip or self.delta != DEFAULT_DELTA):
            raise ValueError("noise, clip and delta under [privacy] do nothing without epsilon. Add it")
        if self.noise == "shared" and not self.secure_aggregation:
            raise ValueError('noise = "shared" needs secure_aggregation = true, which hides the shares')
        if self.key_holder is not None and not self.key_holder.strip():
            raise ValueError("key_holder is empty. Name a device, or remove the key")

    @property
    def hides_updates(self) -> bool:
        return self.secure_aggregation or self.key_holder is not None

    @property
    def hides_participants(self) -> bool:
        return self.epsilon is not None

    @property
    def is_on(self) -> bool:
        return self.hides_updates or self.hides_participants

    @property
    def noise_added(self) -> Noise:
        return cast(Noise, self.noise or ("shared" if self.secure_aggregation else "central"))

    @property
    def hides_sample(self) -> bool:
        """Only then does sampling add to privacy. In a secure sum, devices see who else is in it."""
        return self.hides_participants and self.noise_added == "central" and not self.hides_updates
