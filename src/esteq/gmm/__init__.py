"""The generalised method of moments: more equations than parameters."""
