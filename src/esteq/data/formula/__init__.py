"""A formula and a frame become design matrices."""
