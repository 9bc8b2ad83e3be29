"""What the graph tuner (`tuning`) and the tile autotuner (`tile.autotuning`) share.

A tuner supplies a `Harness`, which builds, checks and times its candidates. A `Tournament` screens each of them
against the incumbent, holds a final among the fastest, and records the trials.

Read `records`, `harness` and `tournament`; then `jobs` (what a worker does in a tournament), `comparison` (the
statistics), `workers` and `executors` (where jobs run), and `log`, `database`, `location` and `conditions` (what is
kept). It may import `codegen` and the layers below it, and knows neither graphs nor tile programs.
"""
