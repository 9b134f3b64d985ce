"""Standard errors side by side, with tests of the model-based ones."""
