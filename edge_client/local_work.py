"""Answering one invitation: patch the model, read the data, do the work and code the result."""

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..federated import Client, ClientWork, LocalResult, Order, StoreModel
from ..federated.assets import Assets
from ..federated.order import NO_RESULT
from ..federated.private.spec import PrivacySpec, ProtocolStep, terms_of
from ..foundation import FedlingError, Refusal
from ..ledger.file import keep_head
from ..models.data import DataError, Source
from ..protocol import Identity
from ..protocol.keys import verify
from ..protocol.messages import OUT_OF_TIME, Invite
from ..protocol.peer_certificates import Verify
from ..quantization import Model, apply_patch
from .client_state import ClientState
from .client_update import DIVERGED, ClientTask, ClientUpdateFn, Declined, client_update
from .hardware import hardware_class
from .privacy_policy import PolicyViolation, PrivacyPolicy
from .state_folder import StateFolder, StoredModel

log = logging.getLogger(__name__)

UNFIT = "it has no data that the model can train on; its log says why"


@dataclass(frozen=True)
class StaleBase:
    """The invitation assumed a model or assets that this device does not hold."""


class ModelCache:
    """Assets and models by digest, so that the virtual devices of one process hold each only once."""

    def __init__(self, verify: Verify = verify) -> None:
        """With a `verify` that remembers, they also check each signature of a secure sum only once."""
        self.verify = verify
        self.assets = weakref.WeakValueDictionary[tuple[bytes, ...], Assets]()
        self.models = weakref.WeakValueDictionary[bytes, Model]()


class LocalWork:
    """A device's model, data and privacy policy, and what it makes of an invitation with them."""

    def __init__(
        self,
        name: str,
        data: Source,
        folder: StateFolder | None = None,
        model_cache: ModelCache | None = None,
        update_fn: ClientUpdateFn | None = None,
    ) -> None:
        """`update_fn` does the work in this device's place, as a simulation's cluster may."""
        self.name, self.hardware, self._update_fn = name, hardware_class(), update_fn
        self._data, self._folder, self._model_cache = data, folder, model_cache or ModelCache()
        self._whole = folder.load_model() if folder else None  # the last model that had the right hash
        self._assets = self._whole.assets if self._whole else Assets((), roomy=folder is None)
        self._model = self._whole.model if self._whole else None
        self._state = ClientState(folder.load_residuals()) if folder else ClientState()

    def act_as(self, identity: Identity) -> None:
        """Before the first invitation."""
        self._privacy_policy = PrivacyPolicy(
            identity, self._folder and self._folder.path, self._model_cache.verify
        )

    @property
    def held(self) -> tuple[tuple[bytes, ...], bytes]:
        """The digests of the assets and of the model."""
        model = self._model
        return self._assets.digests, model.digest if model else b""

    def answer(
        self,
        run: bytes,
        invite: Invite,
        parts: tuple[bytes, ...],
        cancelled: Callable[[], bool],
        max_bytes: float = math.inf,
    ) -> bytes | Declined | StaleBase:
        if self._folder and invite.head:
            keep_head(self._folder.path, invite.head, run)
        try:
            order = Order.from_bytes(invite.order)
            parts, payload = (parts[:-1], b"".join(parts[-1:])) if order.upload is None else (parts, b"")
            if not (parts and self._take_assets(parts[1:]) and self._take_patch(invite, parts[0])):
                return StaleBase()
            if isinstance(order.work, ProtocolStep):
                return self._privacy_policy.take(order.work, payload, self._terms_of)
            if not isinstance(order.work, StoreModel):
                self._privacy_policy.permit(order)
                if order.privacy:
                    return self._private_work(run, invite, order, order.privacy, payload, cancelled)
                return self._work(run, invite, order, cancelled, max_bytes)
            if self._assets.preprocessing.personal:
                with contextlib.suppress(DataError):  # it then has only the shared model
                    self._work(run, invite, order, cancelled, max_bytes)
            self.save()  # before it answers, since the run may then end
            return NO_RESULT
        except PolicyViolation as reason:
            log.warning("Declined round %d, as %s.", invite.round, reason)
            return Declined(str(reason))
        except DataError as error:
            log.error("%s", error)
            return Declined(error.public)
        except FedlingError as error:
            log.error("%s", error)
            return Declined("the model cannot run on its data; its log says why")
        except Refusal as refusal:
            log.error("Refused round %d: %s.", invite.round, refusal)
            return Declined(f"it could not use the invitation, as {refusal}. Is its Fedling up to date?")

    def perform(self, work: ClientWork, client: Client) -> LocalResult:
        """The seam at which a simulated device is timed."""
        return work.run(client)

    def save(self) -> None:
        """Called once the answer is on its way. A crash before costs only a download and a residual."""
        if self._folder and self._whole:
            self._folder.save(self._whole, self._state.error_feedback)

    def _terms_of(self, order: bytes) -> bytes:
        assert self._model
        return terms_of(order, self._assets.blobs, self._model.weights)

    def _private_work(
        self,
        run: bytes,
        invite: Invite,
        order: Order,
        privacy: PrivacySpec,
        payload: bytes,
        cancelled: Callable[[], bool],
    ) -> bytes | Declined:
        """Why work failed tells of the data, so it stays here. With a budget, so does that it failed."""
        bundle, scheme = self._assets.bundle, privacy.scheme
        try:
            answer = self._work(run, invite, order, cancelled, math.inf)
        except FedlingError as error:
            log.error("%s", error)
            answer = Declined(UNFIT)
        if isinstance(answer, Declined):
            if answer.reason == OUT_OF_TIME:
                return answer
            if not self._privacy_policy.has_budget:
                return Declined(UNFIT)
            nothing = LocalResult(1, np.zeros(order.work.sums_size(bundle)))
            answer = scheme.lanes(order.work, nothing, bundle, np.random.default_rng()).pack()
        shape = scheme.shape(order.work, bundle)
        return self._privacy_policy.protect(privacy, self._terms_of(invite.order), shape, answer, payload)

    def _take_assets(self, sent: tuple[bytes, ...]) -> bool:
        if not sent:
            return bool(self._assets.blobs)
        held = self._assets.blobs or (b"",) * 3
        blobs = tuple(new or old for new, old in zip(sent, held, strict=False))
        if len(blobs) != len(held) or not all(blobs):
            return False
        assets = Assets(blobs, self._assets.roomy)
        self._assets = self._model_cache.assets.setdefault(assets.digests, assets)
        return True

    def _take_patch(self, invite: Invite, patch: bytes) -> bool:
        base = self._model if invite.base else None
        if invite.base and (base is None or base.digest != invite.base):
            return False
        model = self._model_cache.models.get(invite.model)
        model = model or (apply_patch(base, patch, self._assets.basis) if patch else base)
        if model is None or self._assets.name_of(model.digest) != invite.model:
            log.warning("The patched model does not have the coordinator's hash. Asking for all of it.")
            self._model = None
            return False
        self._model = self._model_cache.models[invite.model] = model
        before = self._whole
        # The same bundle and origin are the same task, whose personal layers carry over.
        own = before.own if before and before.assets.digests[:2] == self._assets.digests[:2] else None
        tuned = before.tuned if before and before.model is model else None
        self._whole = StoredModel(self._assets, model, invite.round - 1, own, tuned)
        return True

    def _work(
        self, run: bytes, invite: Invite, order: Order, cancelled: Callable[[], bool], max_bytes: float
    ) -> bytes | Declined:
        assets, held, round = self._assets, self._whole, invite.round
        assert held
        examples = self._data.read(assets.preprocessing.schema, assets.bundle.signature)
        task = ClientTask(
            self.name, round, order, held.model.weights, examples, self.hardware, max_bytes, own=held.own
        )
        update_fn = self._update_fn or functools.partial(
            client_update, perform=self.perform, cancelled=cancelled
        )
        worked = self._state.update(run, invite.accepted_round, task, assets, update_fn)
        if isinstance(worked, Declined):
            if worked.reason == DIVERGED:
                log.error("Round %d: %s.", round, DIVERGED)
            return worked
        if isinstance(order.work, StoreModel):
            self._whole = replace(held, tuned=worked.own)
        elif worked.own is not None:
            self._whole = replace(held, own=worked.own)
        if order.work.makes_update:
            rows = f"{worked.examples} example{'' if worked.examples == 1 else 's'}"
            log.info("Round %d: trained on %s; the update is %d bytes.", round, rows, len(worked.coded))
        return worked.coded
