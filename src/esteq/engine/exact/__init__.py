"""The exact routes: from a record of ψ to its rows, its sums and their derivatives."""
