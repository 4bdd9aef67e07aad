"""Trains the network that estimates speech boundaries in noisy recordings, and writes its weights.

python scripts/make_edge_net.py [--examples N] [--steps N] [--resume]
"""

import argparse
from itertools import islice

import numpy as np
from noisy_edges import generate_examples

from rig.production.audio.segmentation import (
    DILATIONS,
    HOP_MS,
    WEIGHTS_FILE,
    compute_activations,
    compute_features,
    compute_probabilities,
    load_weights,
    stack_neighbours,
)

WIDTH = 32
BATCH_SIZE = 32
LEARNING_RATE = 4e-3
TARGET_SIGMA = 0.6
"""The standard deviation of the target distribution, in frames."""


def initialize_weights(input_count, random):
    weights = {
        "in": random.normal(0, input_count**-0.5, (input_count, WIDTH)),
        "in_bias": np.zeros(WIDTH),
        "layers": random.normal(0, 0.5 * (3 * WIDTH) ** -0.5, (len(DILATIONS), 3 * WIDTH, WIDTH)),
        "biases": np.zeros((len(DILATIONS), WIDTH)),
        "out": random.normal(0, 0.05, WIDTH),
    }
    return {name: values.astype(np.float32) for name, values in weights.items()}


def compute_gradients(features, boundaries, weights):
    """Return the cross-entropy gradients, and each example's absolute error in frames."""

    def flatten_batch(values):
        return values.reshape(-1, values.shape[2])

    states = compute_activations(features, weights)
    probabilities = compute_probabilities(states[-1], weights)
    target = np.exp(
        -0.5
        * np.square(
            (np.arange(probabilities.shape[1], dtype=np.float32) - boundaries[:, None]) / TARGET_SIGMA
        )
    )
    error = (probabilities - target / target.sum(axis=1, keepdims=True)) / len(boundaries)
    gradients = {name: np.zeros_like(values) for name, values in weights.items()}
    gradients["out"] = error.ravel() @ flatten_batch(states[-1])
    state_gradient = error[:, :, None] * weights["out"]
    for layer, dilation in reversed(list(enumerate(DILATIONS))):
        active = state_gradient * (states[layer + 1] > states[layer])
        gradients["layers"][layer] = flatten_batch(
            stack_neighbours(states[layer], dilation)
        ).T @ flatten_batch(active)
        gradients["biases"][layer] = flatten_batch(active).sum(axis=0)
        earlier, centre, later = (active @ part.T.copy() for part in np.split(weights["layers"][layer], 3))
        state_gradient += centre
        state_gradient[:, :-dilation] += earlier[:, dilation:]
        state_gradient[:, dilation:] += later[:, :-dilation]
    state_gradient *= states[0] > 0
    gradients["in"], gradients["in_bias"] = (
        flatten_batch(features).T @ flatten_batch(state_gradient),
        flatten_batch(state_gradient).sum(axis=0),
    )
    return gradients, np.abs(probabilities.argmax(axis=1) - boundaries)


def train_network(frames, profiles, is_onset, boundaries, steps, weights, random):
    """Use Adam, with a warm-up and then linear decay of the learning rate to zero."""
    weights = weights or initialize_weights(
        compute_features(frames[:1], profiles[:1], is_onset[:1]).shape[2], random
    )
    means, squares = ({name: np.zeros_like(values) for name, values in weights.items()} for _ in range(2))
    errors_ms = []
    for step in range(1, steps + 1):
        batch = random.integers(len(boundaries), size=BATCH_SIZE)
        features = compute_features(frames[batch], profiles[batch], is_onset[batch])
        gradients, frame_errors = compute_gradients(features, boundaries[batch], weights)
        rate = LEARNING_RATE * min(step / 200, 1 - step / steps)
        for name, gradient in gradients.items():
            means[name] += 0.1 * (gradient - means[name])
            squares[name] += 0.01 * (gradient**2 - squares[name])
            weights[name] -= rate * (means[name] / (np.sqrt(squares[name]) + 1e-8) + 0.02 * weights[name])
        errors_ms.append(frame_errors * HOP_MS)
        if step % 500 == 0:
            print(
                f"step {step}: p50, p80 and p95 miss {np.percentile(errors_ms, [50, 80, 95]).round()} ms",
                flush=True,
            )
            errors_ms.clear()
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--examples", type=int, default=60_000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--resume", action="store_true", help="start from the present weights")
    options = parser.parse_args()
    random = np.random.default_rng(int(options.resume))
    start = dict(load_weights()) if options.resume else None
    columns = zip(*islice(generate_examples(options.examples, random), options.examples), strict=True)
    weights = train_network(
        *(np.array(column, np.float32) for column in columns), options.steps, start, random
    )
    np.savez(WEIGHTS_FILE, **{name: values.astype(np.float16) for name, values in weights.items()})


if __name__ == "__main__":
    main()
