"""Linear algebra, and the tolerances that go with it."""
