"""Built-in models on Dask data. Imported on first use."""
