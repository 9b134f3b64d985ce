"""Run ψ once on stand-ins for its arguments, to learn what it computes."""
