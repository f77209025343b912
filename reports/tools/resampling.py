"""Does the budget hold? The choice among a search's models is repeated on a few rows, and judged on the others.

Each round draws `count` rows, chooses as `shrink` does, and asks whether the winner keeps `max_drop` on the rows that
were not drawn. Those are few too, so even a winner that truly keeps it fails now and then. The plain rule, for
comparison, takes the smallest model that kept it on the drawn rows.
"""

import numpy as np

from qresearch.objectives.metrics import classification_scores
from qresearch.studies.shrink.budget import Budget, Model


def holding_rates(
    budget: Budget,
    models: list[Model],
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
        scores = [
            classification_scores(each[rows], truths[rows], classes)[budget.metric] for each in (baseline, *predictions)
        ]
        return np.subtract(scores[1:], scores[0])

    for _ in range(rounds):
        drawn, others = np.split(rng.permutation(len(truths)), [count])
        reach = 1.96 * np.std([changes(rng.choice(drawn, count)) for _ in range(20)], 0, ddof=1)
        seen: list[Model] = [
            model | {"rows": count, "difference": {"value": change, "interval": [change - far, change + far]}, "at": at}
            for at, (model, change, far) in enumerate(zip(models, changes(drawn), reach, strict=True))
        ]
        kept = [model for model in seen if not budget.misses(model, reported=True)]
        for rule, winner in {"ours": budget.best(seen), "plain": min(kept, key=budget.cost, default=None)}.items():
            if winner:
                held[rule].append(-100 * changes(others)[winner["at"]] <= (budget.max_drop or 0) + 1e-9)
    return {
        rule: {"chose": len(outcomes) / rounds, "held": float(np.mean(outcomes)) if outcomes else None}
        for rule, outcomes in held.items()
    }
