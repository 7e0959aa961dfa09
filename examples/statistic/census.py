"""No training at all: how common is each label across the fleet, and on how many devices does it occur?"""

import numpy as np

from fedling.federated import LocalResult, client_work, federated_map, federated_sum

CLASSES = 3


@client_work(sums=2 * CLASSES)
def count_labels(client):
    counts = np.bincount(client.train.y[0].ravel(), minlength=CLASSES)
    return LocalResult(len(client.train), np.append(counts, counts > 0))


async def census(process, state, setting):
    totals = await federated_sum(federated_map(count_labels, process.distribute(state, setting)))
    rows, devices = np.split(totals.value, 2)
    return state, {"share_of_rows": rows / rows.sum(), "devices_with_it": devices}
