"""What follows a regression: predictions, their averages and marginal effects."""
