"""The entry points, which only join the other packages."""
