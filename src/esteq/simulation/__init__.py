"""Repeat an estimator on generated data, and summarise how it did."""
