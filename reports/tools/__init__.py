"""The code behind our own published reports: benchmarks against peers, the scoreboard and two replications.

It is not installed. `nbs/benchmark.ipynb`, `scoreboard.ipynb`, `sparsity.ipynb` and `tiny.ipynb` import it from the
clone. Each study has a module that measures and writes JSON, and a `_page` module that turns the JSON into a report.
"""
