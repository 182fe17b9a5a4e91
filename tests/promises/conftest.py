import pytest

from tests.promises.case import all_cases


@pytest.fixture(scope="session", params=all_cases(), ids=lambda kind: kind.__name__)
def case(request, tmp_path_factory):
    """Each DataModule's case, on data that tests share and leave as it is."""
    case = request.param(tmp_path_factory.mktemp(request.param.__name__))
    case.write()
    return case


@pytest.fixture
def own_case(case, tmp_path):
    """The same, on data that the test may change."""
    (tmp_path / "data").mkdir()
    own = type(case)(tmp_path / "data")
    own.write()
    return own
