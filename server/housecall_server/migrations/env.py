"""Alembic's entry point. The calling code supplies the connection and owns the transaction."""

from alembic import context

from housecall_server.models import METADATA

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=METADATA,
    render_as_batch=True,
    transactional_ddl=True,
)
context.run_migrations()
