"""What an estimate is made of, and how one is derived from another."""
