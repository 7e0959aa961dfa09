"""q-FedAvg (Li et al. 2020): devices with a higher loss count for more, which evens out their accuracy."""

from dataclasses import replace

from fedling.federated import (
    LocalResult,
    client_work,
    federated_aggregate,
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)

Q, RATE = 1.0, 0.1


@client_work(sums=3, makes_update=True)
def train(client):  # on a device
    (q,) = client.given[0]
    fit = client.trainer.fit(client.weights, client.train, client.batches(), RATE, rng=client.rng)
    boost = (fit.loss_sum / fit.rows) ** q
    return LocalResult(
        fit.rows, [fit.loss_sum, fit.rows, boost * fit.rows], boost * (fit.weights - client.weights)
    )


async def q_fair(process, state, setting):  # on the coordinator
    at_devices = federated_zip([process.distribute(state, setting), federated_broadcast(federated_value(Q))])
    aggregate = (
        await federated_aggregate(federated_map(train, at_devices), process.aggregator, state.aggregator)
    ).value
    mean_boost = aggregate.sums[2] / aggregate.sums[1]
    state, measurements = process.finalize(
        state, replace(aggregate, update=aggregate.update / mean_boost), setting
    )
    return state, measurements | {"mean_boost": mean_boost}
