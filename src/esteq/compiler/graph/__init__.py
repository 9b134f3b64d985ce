"""What a record is made of: nodes, the primitive operations, and the array-like handle on a node."""
