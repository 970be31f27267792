"""`python -m benchmarks.causal_accuracy` scores `causal_graph` where the truth is known."""

import time
import warnings

import numpy as np
import pandas as pd

from stkernels.graph import causal_graph
from tests.networks import LINKS, edges_of, precision_recall_f1, seasonal_counts, simulate

from .gat import DATA

KINDS = {"linear": ["linear"], "non-monotone": ["non-monotone", "square"], "mixed": list(LINKS)}


def score(title: str, series: np.ndarray, true: set[tuple[int, ...]], **options: object) -> None:
    start = time.perf_counter()
    found = edges_of(causal_graph(series, progress=False, **options))
    cells = [f"{value:.2f}" for value in precision_recall_f1(found, true)]
    print("|", " | ".join([title, *cells, f"{time.perf_counter() - start:.1f}"]), "|", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", "causal_graph")
    print("| Series, 4,000 steps | Precision | Recall | F1 | Seconds |\n|---|---|---|---|---|")
    for nodes in (20, 50):
        for seed, (name, kinds) in enumerate(KINDS.items(), 100):
            score(f"{nodes}, {name} links", *simulate(nodes, 4000, kinds, seed))
    score("50, mixed links, Gaussian", *simulate(50, 4000, list(LINKS), 102), estimator="gaussian")
    if DATA.is_dir():
        returns = pd.read_csv(DATA / "finance_returns.csv").to_numpy()
        truth = pd.read_csv(DATA / "finance_truth.csv", header=None).itertuples(index=False)
        between = {tuple(edge) for edge in truth if edge[0] != edge[1]}
        for estimator in ("knn", "gaussian"):
            score(f"25 returns, 3 lags, {estimator}", returns, between, lags=3, estimator=estimator)

    print("\n| Uncoupled counts | Targets with a false parent, of 400 |\n|---|---|")
    for alpha in (0.01, 0.05):
        graphs = [
            causal_graph(
                seasonal_counts(50, 2000, period, seed, level), alpha=alpha, progress=False
            )
            for seed, (period, level) in enumerate(
                [(24, 0.5), (24, 20), (96, 5), (288, 2)] * 2, 100
            )
        ]
        print(
            f"| `alpha={alpha}` | {sum(len(g.edge_index[1].unique()) for g in graphs) / 400:.1%} |"
        )


if __name__ == "__main__":
    main()
