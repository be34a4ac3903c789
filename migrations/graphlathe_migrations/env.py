"""Run by Alembic, on the connection that `graphlathe_migrations.configuration` was given."""

from alembic import context

from graphlathe_app.store.tables import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata)
with context.begin_transaction():
    context.run_migrations()
