"""The models in which an outcome follows a linear predictor."""
