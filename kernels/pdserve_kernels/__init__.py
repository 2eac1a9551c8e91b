"""One set of ops with several implementations. Every module here is private."""
