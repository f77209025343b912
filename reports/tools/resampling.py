"""Does the budget hold? The choice among a search's models is repeated on a few rows, and judged on the others.

Each round draws `count` rows, chooses as `shrink` does, and asks whether the winner keeps `max_drop` on the rows that
were not drawn. Those are few too, so even a winner that truly keeps it fails now and then. The plain rule, for
comparison, takes the best model that kept it on the drawn rows. The models themselves stay as they are.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qresearch.config.files import Result
from qresearch.objectives.metrics import classification_scores
from qresearch.results.studies import TrialModel
from qresearch.studies.shrink.budget import Budget
from qresearch.studies.shrink.drop import estimated_change

PREFERENCES = ("size", "speed")


@dataclass(frozen=True)
class Pool:
    "Labelled rows, with the logits of the baseline, and those of each of the `models`, in the order of the search."

    labels: np.ndarray
    baseline: np.ndarray
    models: Sequence[TrialModel]
    logits: Sequence[np.ndarray]

    def counted_drop(self, metric: str, index: int, rows: np.ndarray) -> float:
        "In points."
        labels, classes = self.labels[rows], self.baseline.shape[1]
        before = classification_scores(self.baseline[rows].argmax(1), labels, classes)[metric]
        after = classification_scores(self.logits[index][rows].argmax(1), labels, classes)[metric]
        return 100 * (before - after)

    def as_seen_on(self, metric: str, index: int, rows: np.ndarray) -> TrialModel:
        estimate = estimated_change(metric, self.baseline[rows], self.logits[index][rows], self.labels[rows])
        return self.models[index].model_copy(update={"estimate": estimate})


def _rates(pool: Pool, budget: Budget, winners: list[int | None], rests: list[np.ndarray]) -> Result:
    "Each round has a winner or none, and the rows that it did not draw."
    assert budget.max_drop is not None
    chosen = [(winner, rest) for winner, rest in zip(winners, rests, strict=True) if winner is not None]
    if not chosen:
        return {"chose": 0, "held": None, "median_cost": None}
    held = [pool.counted_drop(budget.metric.name, *choice) <= budget.max_drop + 1e-9 for choice in chosen]
    costs = [abs(budget.cost(pool.models[winner])) for winner, _ in chosen]
    return {"chose": len(chosen) / len(winners), "held": float(np.mean(held)), "median_cost": statistics.median(costs)}


def _winners(budget: Budget, pool: Pool, drawn: np.ndarray) -> dict[tuple[str, str], int | None]:
    "By preference and by rule."
    metric = budget.metric.name
    seen: list[TrialModel] = []
    for index in range(len(pool.models)):
        seen.append(budget.tried_after(seen, pool.as_seen_on(metric, index, drawn)))

    def passes_ours(index: int) -> bool:
        return not budget.misses(seen[index])

    def passes_plain(index: int) -> bool:
        assert budget.max_drop is not None
        return pool.counted_drop(metric, index, drawn) <= budget.max_drop

    winners = {}
    for preference in PREFERENCES:
        costs = [replace(budget, prefer=preference).cost(model) for model in pool.models]
        best_first = np.argsort(costs).tolist()
        winners[preference, "ours"] = next(filter(passes_ours, best_first), None)
        winners[preference, "plain"] = next(filter(passes_plain, best_first), None)
    return winners


def holding_rates(budget: Budget, pool: Pool, count: int, rounds: int) -> Result:
    """By preference and by rule: how often it `chose` a model, how often that `held`, and the `median_cost` of its
    winners, which is their size or their speed-up."""
    generator = np.random.default_rng(0)
    draws = [np.split(generator.permutation(len(pool.labels)), [count]) for _ in range(rounds)]
    winners = [_winners(budget, pool, drawn) for drawn, _ in draws]
    rests = [rest for _, rest in draws]
    rates: Result = {"rows": count, "rounds": rounds}
    for preference in PREFERENCES:
        preferring = replace(budget, prefer=preference)
        rates[preference] = {
            rule: _rates(pool, preferring, [each[preference, rule] for each in winners], rests)
            for rule in ("ours", "plain")
        }
    return rates
