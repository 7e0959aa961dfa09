"""What a device carries from one round to the next, on a real fleet and in every simulation."""

from dataclasses import dataclass, field, replace

from ..federated.assets import Assets
from .client_update import ClientTask, ClientUpdateFn, Declined, EncodedResult
from .error_feedback import ErrorFeedback


@dataclass(slots=True)
class ClientState:
    """A device's residuals and local layers. Both go back if the update that they came with did not count."""

    error_feedback: ErrorFeedback = field(default_factory=ErrorFeedback)
    local_layers: ErrorFeedback = field(default_factory=ErrorFeedback)  # weights, kept by the same rule

    def __bool__(self) -> bool:
        return bool(self.error_feedback.residuals or self.local_layers.residuals)

    def update(
        self, run: bytes, accepted_round: int, task: ClientTask, assets: Assets, update_fn: ClientUpdateFn
    ) -> EncodedResult | Declined:
        """Do the task from the state of `accepted_round`. The task's own weights serve after a restart."""
        carried, own = (kept.settle(run, accepted_round) for kept in (self.error_feedback, self.local_layers))
        own = task.own if own is None and accepted_round else own
        result = update_fn(replace(task, carried=carried, own=own), assets)
        if isinstance(result, EncodedResult) and task.order.work.makes_update:
            for kept, values in ((self.error_feedback, result.residual), (self.local_layers, result.own)):
                if values is not None:
                    kept.propose(run, task.round, values)
        return result
