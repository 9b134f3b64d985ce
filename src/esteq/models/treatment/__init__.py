"""The parts of `ate`: the study, its equations, the working models and the result."""
