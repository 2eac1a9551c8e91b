"""The `pdserve` command. Its modules are not a public API."""
