"""The user's function as plain Python: its arguments, its calls and what it returns."""
