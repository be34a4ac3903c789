"""Tells workers that a job is waiting. A lost message only delays it: they also poll."""

import logging
from urllib.parse import parse_qsl, urlencode

from celery import Celery
from kombu.exceptions import KombuError
from redis import RedisError

log = logging.getLogger(__name__)
TASK = "graphlathe.run"


def queue_name(device: str, format: str) -> str:
    return f"graphlathe.{device}.{format}"


def _verifying(url: str) -> str:
    """Left to itself, Celery takes any certificate for `rediss://`."""
    if not url.startswith("rediss://"):
        return url
    address, _, query = url.partition("?")
    options = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"} | dict(parse_qsl(query))
    return f"{address}?{urlencode(options)}"


def connect(url: str) -> Celery:
    celery = Celery("graphlathe", broker=_verifying(url), set_as_current=False)
    celery.conf.update(
        task_ignore_result=True,
        task_publish_retry=False,
        # A solo worker fetches nothing while it runs a job, so it needs no cap. With one, a single
        # acknowledgement lost to a Redis restart would use the cap up and leave it deaf for good.
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={"socket_connect_timeout": 2, "socket_timeout": 5},
    )
    return celery


def announce(celery: Celery, job_id: str, device: str, format: str) -> None:
    try:
        with celery.connection_for_write(transport_options={"max_retries": 0}) as connection:
            celery.send_task(
                TASK, [job_id], queue=queue_name(device, format), connection=connection
            )
    except (KombuError, RedisError, OSError) as error:
        log.warning("The broker is unavailable: %s", error, extra={"job_id": job_id})


def reachable(celery: Celery) -> bool:
    try:
        with celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except (KombuError, RedisError, OSError):
        return False
    return True
