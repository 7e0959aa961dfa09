import numpy as np

from fedling.experiment import RunFolder, load_task
from fedling.firmware_sim import simulate


def test_server_weight_decay_takes_its_share_off_the_weights_beside_the_step(task, tmp_path):
    def weights(decay, rate):
        training = {"rounds": 1, "server_learning_rate": rate, "server_weight_decay": decay}
        run = tmp_path / f"{decay}-{rate}"
        simulate(load_task(task, training=training, compression={"preset": "none"}), run, cores=1)
        return RunFolder(run).resume({}).state.weights

    stepped = weights(0, 0.5)
    first = 2 * stepped - weights(0, 1)
    np.testing.assert_allclose(weights(0.4, 0.5), stepped - 0.4 * 0.5 * first, atol=1e-5)
