from tests.service.fixtures import api, database_url, embedded, postgres, service  # noqa: F401
