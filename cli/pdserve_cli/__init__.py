"""The `pdserve` command. Every module here is private."""
