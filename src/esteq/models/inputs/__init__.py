"""From a model's arguments to a `Sample`: aligned arrays, and where they came from."""
