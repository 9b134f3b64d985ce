"""Join estimates after they have been made: `stack` (stack.py) and `given=` (given.py).

1. An estimate comes from one or more *steps*: fits, or estimates known by their covariance (steps.py).
2. The steps' rows are paired by unit, which puts the steps in groups (pairing.py).
3. A *plan* gives some groups a covariance (plans.py), whose columns are lined up on their joint rows (rows.py).
4. Each plan is an independent *source* of variance (sources.py), and the result is `Joined` (joined.py).
"""
