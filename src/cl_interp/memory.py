"""Running out of memory, which torch raises as it does any other failure of a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a GPU or the CPU had no room."""
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def tolerating(*errors: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, for trying something on a model. Running out of memory says nothing
    about the model, so that is raised all the same."""
    try:
        yield
    except errors as error:
        if is_out_of_memory(error):
            raise
