"""Does the budget hold? The choice among a search's models is repeated on a few rows, and judged on the others.

Each round draws `count` rows, chooses as `shrink` does, and asks whether the winner keeps `max_drop` on the rows that
were not drawn. Those are few too, so even a winner that truly keeps it fails now and then. The plain rule, for
comparison, takes the smallest model that kept it on the drawn rows.
"""

from collections.abc import Sequence

import numpy as np

from qresearch.objectives.metrics import classification_scores
from qresearch.results.scores import Estimate
from qresearch.results.studies import TrialModel
from qresearch.studies.shrink.budget import Budget


def holding_rates(
    budget: Budget,
    models: Sequence[TrialModel],
    predictions: np.ndarray,
    baseline: np.ndarray,
    truths: np.ndarray,
    count: int,
    rounds: int = 200,
) -> dict[str, dict[str, float | None]]:
    """`predictions` has each model's class for each row. For each rule, how often it `chose` a model, and how often
    that `held`, which is None if it never chose."""
    rng = np.random.default_rng(0)
    classes = truths.max() + 1
    held: dict[str, list[bool]] = {"ours": [], "plain": []}

    def changes(rows: np.ndarray) -> np.ndarray:
        metric = budget.metric.name
        scores = [classification_scores(each[rows], truths[rows], classes)[metric] for each in (baseline, *predictions)]
        return np.subtract(scores[1:], scores[0])

    for _ in range(rounds):
        drawn, others = np.split(rng.permutation(len(truths)), [count])
        reach = 1.96 * np.std([changes(rng.choice(drawn, count)) for _ in range(20)], 0, ddof=1)
        seen = []
        for model, change, far in zip(models, changes(drawn), reach, strict=True):
            difference = Estimate(value=change, interval=[change - far, change + far])
            seen.append(model.model_copy(update={"rows": count, "difference": difference}))
        kept = [model for model in seen if not budget.misses(model, on_test_set=True)]
        for rule, winner in {"ours": budget.best(seen), "plain": min(kept, key=budget.cost, default=None)}.items():
            if winner:
                held[rule].append(-100 * changes(others)[seen.index(winner)] <= (budget.max_drop or 0) + 1e-9)
    return {
        rule: {"chose": len(outcomes) / rounds, "held": float(np.mean(outcomes)) if outcomes else None}
        for rule, outcomes in held.items()
    }
