"""Does the budget hold: the choice among a search's models, made again and again on a few rows, and judged on the
others."""

import numpy as np

from qresearch.objectives.metrics import classification_scores
from qresearch.studies.shrink.budget import Budget, Model


# Each round draws `count` rows, chooses as `shrink` does, and asks whether the winner keeps `max_drop` on the rows
# that were not drawn. Those are few too, so even a winner that truly keeps it fails now and then. Beside it stands the
# plain rule: the smallest model that kept it on the drawn rows.
def holding_rates(
    budget: Budget,
    models: list[Model],
    said: np.ndarray,
    baseline: np.ndarray,
    truths: np.ndarray,
    count: int,
    rounds: int = 200,
) -> dict[str, dict[str, float | None]]:
    """`said` has each model's class for each row. For each rule, how often it `chose` a model, and how often that
    `held`, which is None if it never chose."""
    chance, classes, held = np.random.default_rng(0), truths.max() + 1, {"ours": list[bool](), "plain": list[bool]()}

    def changes(rows: np.ndarray) -> np.ndarray:
        scores = [classification_scores(each[rows], truths[rows], classes)[budget.metric] for each in (baseline, *said)]
        return np.subtract(scores[1:], scores[0])

    for _ in range(rounds):
        drawn, others = np.split(chance.permutation(len(truths)), [count])
        reach = 1.96 * np.std([changes(chance.choice(drawn, count)) for _ in range(20)], 0, ddof=1)
        seen: list[Model] = [
            model | {"rows": count, "difference": {"value": change, "interval": [change - far, change + far]}, "at": at}
            for at, (model, change, far) in enumerate(zip(models, changes(drawn), reach, strict=True))
        ]
        kept = [model for model in seen if not budget.misses(model, reported=True)]
        for rule, winner in {"ours": budget.best(seen), "plain": min(kept, key=budget.cost, default=None)}.items():
            if winner:
                held[rule].append(-100 * changes(others)[winner["at"]] <= (budget.max_drop or 0) + 1e-9)
    return {
        rule: {"chose": len(found) / rounds, "held": float(np.mean(found)) if found else None}
        for rule, found in held.items()
    }
