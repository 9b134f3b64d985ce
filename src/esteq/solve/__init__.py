"""A system and a start become a verified root, or a diagnosis."""
