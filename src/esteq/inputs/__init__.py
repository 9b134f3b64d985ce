"""Where version 0.1 kept a function that its pickles name."""
