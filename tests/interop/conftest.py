"""The independent readers, which cases run, and which share a process. A reader that cannot start fails its tests."""

import re

import pytest
from support import Reader, read

pytest.register_assert_rewrite("views")
pytest_plugins = ["buckets", "mysql", "postgres"]

# The fixtures that are slow to start. A test is in the group of the first that it uses. Spark has two, since its tests
# would take longer in one process than all the others together.
SLOW_FIXTURES = ["first_spark", "spark", "mysql_servers"]
# These start first, so that no process is left alone with one at the end.
LONG_GROUPS = [*SLOW_FIXTURES, "test_stage_cases", "test_stages", "test_fencing", "test_cluster", "test_faults"]

# The cases of slow tests that run only with `--long`. Each of these tests has others that always run.
LONG_CASES = {
    "test_there_and_back": r"(record-8|\{.*-9)-copy_on_write|(record-9|\{.*-8)-merge_on_read",
    "test_each_past_snapshot_and_the_changes_between": r"cow-v9_txns_(?!simple_nometa).*|mor.*txns_(?!complex_meta).*",
    "test_a_writer_that_wakes_after_a_takeover_exits_and_harms_nothing": "at once|after archiving",
    "test_a_writer_that_is_taken_over_harms_nothing": "(request|log|deletes|plan|base)-killed",
    "test_a_lost_process_ends_all_and_two_then_finish_the_tables": "cut off",
    "test_every_message_counts_once_and_in_order_through_kills_and_other_sizes": "[2-9]",
    "test_every_case_equals_its_query_after_each_checkpoint_and_kill": "1",
    "test_each_query_by_time_is_exact_after_late_rows_and_kills": "1",
    "test_generated_filters_give_the_models_rows_before_and_after_spark_writes": "5",
    "test_generated_filters_give_the_models_rows_after_every_service": "1",
    "test_every_key_and_value_is_found_and_spark_upserts_by_our_record_index": "copy_on_write",
    "test_each_index_rules_files_out": "copy_on_write",
    "test_other_engines_read_what_replace_commits_leave": "copy_on_write",
    "test_other_engines_read_a_table_after_each_kind_of_ddl": "copy_on_write",
    "test_spark_s_altered_tables_are_read_by_id": "copy_on_write",
    "test_postgres_is_followed_in_place": "1",
    "test_mysql_is_followed_in_place": "0-mariadb|1-mysql",
    "test_spark_carries_on_our_table_with_its_own_services": "copy_on_write",
    "test_with_early_flushes_log_rollover_and_a_kill": "copy_on_write",
    "test_untouched_row_groups_are_carried_over": "copy_on_write",
    "test_after_archiving": "copy_on_write",
    "test_before_and_after_a_rollback": "copy_on_write",
    "test_no_byte_is_left_of_a_person_whom_the_database_has_deleted": "False",
    "test_each_kind_of_ddl_is_followed_or_reloads_its_table": "True-mariadb|False-mysql",
    "test_mysql": "0-mariadb|1-mysql",
    "test_other_engines_read_partial_rows": "copy_on_write",
    "test_spark_follows_each_kind_of_ddl_by_id": "copy_on_write",
    "test_as_written_and_after_compaction_and_cleaning": "copy_on_write",
    "test_a_history_load_and_then_upserts": "merge_on_read-insert|copy_on_write-bulk_insert",
}


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run every case of the slow tests")


def is_long(item):
    cases = LONG_CASES.get(item.originalname)
    return cases is not None and re.fullmatch(cases, item.callspec.id) is not None


def group_of(item):
    return next((fixture for fixture in SLOW_FIXTURES if fixture in item.fixturenames), item.path.stem)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With `--dist loadgroup`, one process runs all the tests of a group, or else of a file."""
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[item for item in items if is_long(item)])
        items[:] = [item for item in items if not is_long(item)]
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
