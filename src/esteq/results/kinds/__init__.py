"""The further kinds of estimate and fit."""
