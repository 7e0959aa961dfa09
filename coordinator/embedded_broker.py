"""A broker for demos and tests, on loopback, that needs nothing but Python.

It is amqtt, which neither enforces keepalives nor checks who publishes. A real fleet uses Mosquitto.
"""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..foundation import FedlingError


@contextmanager
def embedded_broker(port: int = 0) -> Iterator[str]:
    """Serve in a thread of this process until the block ends. Yields the broker's address."""
    import asyncio  # 2 MB that a coordinator with another broker does without

    from amqtt.broker import Broker

    for noisy in ("amqtt", "transitions", "asyncio"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise FedlingError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another."
        ) from None
    config = {
        "listeners": {"default": {"type": "tcp", "bind": f"127.0.0.1:{port}"}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }

    async def start() -> Broker:
        broker = Broker(config)
        await broker.start()
        return broker

    async def stop(broker: Broker) -> None:
        await asyncio.wait([asyncio.create_task(broker.shutdown())], timeout=3)
        if rest := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in rest:
                task.cancel()
            await asyncio.wait(rest, timeout=1)

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="fedling-broker", daemon=True)
    thread.start()
    try:
        broker = asyncio.run_coroutine_threadsafe(start(), loop).result()
        try:
            yield f"mqtt://127.0.0.1:{port}"
        finally:
            asyncio.run_coroutine_threadsafe(stop(broker), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
