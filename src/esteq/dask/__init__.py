"""The engine on Dask: each partition becomes an ordinary system on a worker. Imported on first use."""

from esteq.dask import checks  # noqa: F401 (it registers the passes of partitioned equations)
