"""From the user's function to a program for its rows, its sums and their derivatives."""
