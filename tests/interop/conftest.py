"""The independent readers, and which tests share a process. A reader that cannot start fails its tests."""

import pytest
from support import Reader, read

pytest.register_assert_rewrite("views")
pytest_plugins = ["buckets", "mysql", "postgres"]

# The fixtures that are slow to start. A test is in the group of the first that it uses. Spark has two, since its tests
# would take longer in one process than all the others together.
SLOW_FIXTURES = ["first_spark", "spark", "mysql_servers"]
# These start first, so that no process is left alone with one at the end.
LONG_GROUPS = [*SLOW_FIXTURES, "test_stage_cases", "test_stages", "test_fencing", "test_cluster", "test_faults"]


def group_of(item):
    return next((fixture for fixture in SLOW_FIXTURES if fixture in item.fixturenames), item.path.stem)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, one process runs all the tests of a group, or else of a file."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(key=lambda item: group_of(item) not in LONG_GROUPS)


def started(*arguments):
    reader = Reader(*arguments)
    yield reader
    reader.close()


@pytest.fixture(scope="session")
def spark():
    yield from started("spark", "--hudi", "1.2.0")


@pytest.fixture(scope="session")
def first_spark():
    """The oldest line of Hudi that reads table version 8."""
    yield from started("spark", "--hudi", "1.0.2")


@pytest.fixture(scope="session")
def hudi_rs():
    yield from started("hudi-rs")


@pytest.fixture
def all_read(spark, first_spark, hudi_rs):
    def check(table, expected):
        assert read(table) == expected, "lakerace"
        for reader in (hudi_rs, spark, first_spark):
            assert reader.read(table) == expected, reader.name

    return check
