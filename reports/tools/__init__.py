"""The code behind our own figures: the scoreboard, benchmarks against peers, and two replications.

It is not installed. `nbs/benchmark.ipynb`, `scoreboard.ipynb`, `sparsity.ipynb` and `tiny.ipynb` import it from the
clone. Each study has a module that measures and writes JSON, and a `_page` module that turns the JSON into a report.
The other modules print a figure of the manual, which gives their commands.
"""
