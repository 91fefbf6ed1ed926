from tests.cl_interp.data.fixtures import datasets_cache, digits  # noqa: F401
