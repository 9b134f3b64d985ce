"""Join estimates after they have been made: `stack`, and `given=`.

An estimate comes from one or more *steps* (steps.py). Their rows are paired by unit (pairing.py), a covariance is
chosen and computed for each set of steps that share units (covariances.py), and the result is `Joined`.
"""
