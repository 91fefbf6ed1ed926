import pytest

import cl_interp
from tests.cl_interp.analyses.studies import drifting, first_rows


@pytest.fixture(scope="session")
def replayed(tmp_path_factory):
    """Three tasks of two classes, with five images of each class replayed."""
    study = drifting(replay=first_rows(10), sites=["0", "features"])
    return cl_interp.record(study, tmp_path_factory.mktemp("replayed"))
