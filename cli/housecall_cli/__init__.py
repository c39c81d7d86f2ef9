"""The `housecall` command. Server and worker code is imported only by the commands that use it."""
