from tests.store.conftest import empty_data_directory, history, postgres, postgres_server  # noqa: F401
