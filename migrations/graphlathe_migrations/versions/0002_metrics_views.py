"""Views for Grafana and other SQL clients. Their columns are a public interface."""

from alembic import op

revision = "0002"
down_revision = "0001"

VIEWS = {
    "metrics_jobs": """
        SELECT jobs.id AS job_id, projects.name AS project, jobs.model_name AS model,
            jobs.created_at, finished_at, status, error_code, target, format, result_format,
            hardware, threads, cached_from, queue_seconds, run_seconds,
            speedup, speedup_low, speedup_high, verdict, latency_before_ms, latency_after_ms,
            transposes_before, transposes_after, transpose_bytes_before, transpose_bytes_after,
            nodes_before, nodes_after, flops_before, flops_after,
            size_bytes_before, size_bytes_after, max_error
        FROM jobs JOIN projects ON projects.id = jobs.project_id
    """,
    "metrics_tags": "SELECT job_id, tag FROM job_tags",
    "metrics_passes": """
        SELECT job_id, position, name, seconds, nodes_before, nodes_after, rewrites, refusals,
            rolled_back
        FROM job_passes
    """,
}


def upgrade() -> None:
    for name, query in VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")
