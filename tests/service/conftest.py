from tests.service.fixtures import (  # noqa: F401
    api,
    database_url,
    embedded,
    postgres,
    redis,
    service,
)
