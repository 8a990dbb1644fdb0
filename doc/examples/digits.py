"""Train a small network on handwritten digits, from a table that stays on the device.

Data: "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository), as bundled with scikit-learn.
"""

import pickle
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import jax.monitoring
import numpy as np
from sklearn.datasets import load_digits

import pytensor
import pytensor.tensor as pt


N_TRAIN = 1400  # 21 batches of 64 rows, and a last one of 56
BATCH = 64
HIDDEN = 64
LEARNING_RATE = 0.5


@dataclass
class Result:
    losses: np.ndarray  # one row per epoch, one column per batch
    accuracy: float
    seconds_per_step: float
    compilations: int
    checkpoint: bytes | None


@contextmanager
def record_compilations():
    """Yield a list that gains an entry each time XLA compiles a program."""
    durations = []

    def record_event(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def build_functions(mode):
    """Return functions for one training step and for the held-out accuracy."""
    rng = np.random.default_rng(0)
    images, digits = load_digits(return_X_y=True)
    order = rng.permutation(len(images))
    images, digits = images[order] / 16, digits[order]
    data, labels = pytensor.shared(images[:N_TRAIN]), pytensor.shared(digits[:N_TRAIN])

    W1 = pytensor.shared(rng.normal(size=(64, HIDDEN)) / 8)
    W2 = pytensor.shared(rng.normal(size=(HIDDEN, 10)) / 8)
    b1, b2 = pytensor.shared(np.zeros(HIDDEN)), pytensor.shared(np.zeros(10))

    def compute_log_probabilities(x):
        return pt.special.log_softmax(pt.tanh(x @ W1 + b1) @ W2 + b2, axis=-1)

    i = pt.lscalar("i")
    x = data[i * BATCH : (i + 1) * BATCH]
    y = labels[i * BATCH : (i + 1) * BATCH]
    loss = -compute_log_probabilities(x)[pt.arange(y.shape[0]), y].mean()
    updates = {w: w - LEARNING_RATE * pt.grad(loss, w) for w in (W1, b1, W2, b2)}
    step = pytensor.function([i], loss, updates=updates, mode=mode)

    predictions = compute_log_probabilities(pytensor.shared(images[N_TRAIN:])).argmax(
        axis=-1
    )
    return step, pytensor.function(
        [], pt.eq(predictions, digits[N_TRAIN:]).mean(), mode=mode
    )


@contextmanager
def save_checkpoints(variables, seconds):
    """Yield a list that holds the latest pickle of `variables`, which a thread renews."""
    latest, done = [], threading.Event()

    def save_periodically():
        while not done.wait(seconds):
            latest[:] = [pickle.dumps(variables)]

    thread = threading.Thread(target=save_periodically)
    thread.start()
    try:
        yield latest
    finally:
        done.set()
        thread.join()


def train_network(mode="JAX", epochs=30, checkpoint_seconds=None):
    step, accuracy = build_functions(mode)
    weights = [spec.variable for spec in step.maker.inputs if spec.update is not None]
    batches = range(-(-N_TRAIN // BATCH))
    losses, seconds = [], []
    with (
        record_compilations() as compilations,
        save_checkpoints(weights, checkpoint_seconds) as latest,
    ):
        for epoch in range(1, epochs + 1):
            start = time.perf_counter()
            losses.append([float(step(i)) for i in batches])
            seconds.append((time.perf_counter() - start) / len(batches))
            if epoch == 1 or epoch % 5 == 0:
                print(
                    f"epoch {epoch:2}/{epochs}  loss {np.mean(losses[-1]):.4f}",
                    flush=True,
                )
    return Result(
        np.array(losses),
        float(accuracy()),
        float(np.median(seconds)),
        len(compilations),
        latest[0] if latest else None,
    )


if __name__ == "__main__":
    result = train_network()
    print(f"held-out accuracy: {result.accuracy:.1%}")
    print(f"time per step: {result.seconds_per_step * 1e3:.3f} ms")
    print(f"XLA compilations in training: {result.compilations}")
