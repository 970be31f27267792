"""Simulated series whose causal graph is known."""

import numpy as np

LINKS = {
    "linear": lambda x: 0.5 * x,
    "non-monotone": lambda x: 1.2 * np.cos(1.5 * x),
    "square": lambda x: 0.8 * np.abs(x),
}


def simulate(nodes, steps, kinds, seed=0, lags=1):
    """The series [T, N], and the edges as (sender, receiver, lag).

    The first six nodes are a chain, and the first also drives the next four. Each other node has
    up to three parents among those before it.
    """
    random = np.random.default_rng(seed)
    pairs = [(node - 1 if node < 6 else 0, node) for node in range(1, min(nodes, 10))]
    for node in range(10, nodes):
        pairs += [(int(p), node) for p in random.choice(node, random.integers(4), replace=False)]
    edges = [(*pair, int(random.integers(1, lags + 1))) for pair in pairs]
    noise, series = random.normal(size=(steps + 100, nodes)), np.zeros((steps + 100, nodes))
    for node in range(nodes):
        drive = noise[:, node]
        for sender, _, lag in [edge for edge in edges if edge[1] == node]:
            parent = series[:, sender] / series[:, sender].std()
            drive += random.choice([-1, 1]) * LINKS[random.choice(kinds)](np.roll(parent, lag))
        series[:, node] = autoregress(drive, random.uniform(0.2, 0.7))
    return series[100:], set(edges)


def autoregress(drive, memory):
    values = drive.copy()
    for step in range(1, len(values)):
        values[step] += memory * values[step - 1]
    return values


def seasonal_counts(nodes, steps, period, seed=0, level=5.0):
    """Uncoupled Poisson counts, whose rates share a daily profile and each drift on their own."""
    random = np.random.default_rng(seed)
    profile = 1.2 * np.sin(2 * np.pi * np.arange(steps) / period)[:, None]
    drift = autoregress(0.15 * random.normal(size=(steps, nodes)), 0.9)
    return random.poisson(level * np.exp(profile + drift)).astype(float)


def edges_of(graph):
    return set(zip(*graph.edge_index.tolist(), graph.lags.tolist(), strict=True))


def precision_recall_f1(found, true):
    hits = len(found & true)
    return hits / max(len(found), 1), hits / len(true), 2 * hits / (len(found) + len(true))
