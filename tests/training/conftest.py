import pytest

from tests.training.watching import watched


@pytest.fixture(scope="package")
def default(tmp_path_factory):
    return watched(tmp_path_factory.mktemp("default"))
