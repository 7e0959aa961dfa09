"""Server optimizers, which turn the mean update into a change of the weights (FedOpt, Reddi et al. 2021)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

State = dict[str, Any]  # numbers and arrays, so that it fits a checkpoint


class ServerOptimizer(Protocol):
    """An optimizer that takes a round's mean update as its negative gradient."""

    adaptive: ClassVar[bool]  # it rescales each weight's change

    @property
    def learning_rate(self) -> float: ...

    def step(self, state: State, update: np.ndarray) -> tuple[State, np.ndarray]:
        """The next state, which is empty at first, and the change to add to the weights."""
        ...


@dataclass(frozen=True)
class Sgd:
    """Adds the mean update, times the rate. At a rate of 1 that is plain FedAvg."""

    adaptive: ClassVar[bool] = False
    learning_rate: float = 1.0

    def step(self, state: State, update: np.ndarray) -> tuple[State, np.ndarray]:
        return {}, self.learning_rate * update


@dataclass(frozen=True)
class Momentum:
    """FedAvgM: adds a decaying sum of the mean updates."""

    adaptive: ClassVar[bool] = False
    learning_rate: float = 1.0
    momentum: float = 0.9

    def step(self, state: State, update: np.ndarray) -> tuple[State, np.ndarray]:
        velocity = self.momentum * state.get("velocity", 0.0) + update
        return {"velocity": velocity}, self.learning_rate * velocity


@dataclass(frozen=True)
class Adagrad:
    """FedAdagrad: divides each weight's update by the root of its summed squares."""

    adaptive: ClassVar[bool] = True
    learning_rate: float = 0.03
    epsilon: float = 1e-7

    def step(self, state: State, update: np.ndarray) -> tuple[State, np.ndarray]:
        squares = state.get("squares", 0.0) + update * update
        return {"squares": squares}, self.learning_rate * update / (np.sqrt(squares) + self.epsilon)


@dataclass(frozen=True)
class Adam:
    """FedAdam: divides a moving mean of the updates by the root of their moving mean square."""

    adaptive: ClassVar[bool] = True
    learning_rate: float = 0.01
    momentum: float = 0.9
    beta_2: float = 0.99
    epsilon: float = 1e-7

    def step(self, state: State, update: np.ndarray) -> tuple[State, np.ndarray]:
        steps = state.get("steps", 0) + 1
        mean = self.momentum * state.get("mean", 0.0) + (1 - self.momentum) * update
        squares = self._squares(state.get("squares", 0.0), update * update)
        rate = self.learning_rate * (1 - self.beta_2**steps) ** 0.5 / (1 - self.momentum**steps)
        return {"steps": steps, "mean": mean, "squares": squares}, rate * mean / (
            np.sqrt(squares) + self.epsilon
        )

    def _squares(self, before: np.ndarray, now: np.ndarray) -> np.ndarray:
        return before + (1 - self.beta_2) * (now - before)


@dataclass(frozen=True)
class Yogi(Adam):
    """FedYogi: Adam with additive changes to the mean square, so that step sizes grow more slowly."""

    def _squares(self, before: np.ndarray, now: np.ndarray) -> np.ndarray:
        return before + (1 - self.beta_2) * now * np.sign(now - before)


SERVER_OPTIMIZERS: dict[str, Callable[..., ServerOptimizer]] = {
    "sgd": Sgd,
    "momentum": Momentum,
    "adam": Adam,
    "yogi": Yogi,
    "adagrad": Adagrad,
}
