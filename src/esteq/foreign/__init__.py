"""Models that other libraries have fitted, read as estimating equations. No such library is imported."""
