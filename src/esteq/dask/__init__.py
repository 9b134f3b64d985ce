"""The engine on Dask: each partition becomes an ordinary system on a worker. Imported on first use."""
