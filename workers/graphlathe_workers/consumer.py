"""Runs a worker under Celery."""

from celery import signals

from graphlathe.catalog.runtimes import queues
from graphlathe_app.store import broker
from graphlathe_workers.worker import Worker


def consume(worker: Worker, broker_url: str) -> int:
    """Work until SIGINT or SIGTERM. Returns the exit status."""
    celery = broker.connect(broker_url)

    @celery.task(name=broker.TASK)
    def run(job_id: str) -> None:
        # The database picks the job, for fairness between projects. So a message that comes
        # twice, or for a job that has been taken, costs one query.
        worker.drain()

    # A receiver here keeps Celery from replacing our log handlers.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_shutting_down.connect(lambda **_: worker.stop(), weak=False)
    machine = worker.machine
    consumer = celery.Worker(
        hostname=f"{worker.id}@{worker.name}",
        queues=[broker.queue_name(*pair) for pair in queues(machine.devices, machine.formats)],
        # Each job has a subprocess of its own already.
        pool="solo",
        concurrency=1,
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    with worker:
        consumer.start()
    return consumer.exitcode or 0
