"""The average effect of a treatment.

`ate` reads a `study` of arms and groups. It adds the `working` models, or cross-fits `learners` in their place,
solves the one ψ of `equations`, and returns the `result`.
"""
