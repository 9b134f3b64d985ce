"""Times to an event: Cox's model, and curves without a model."""
