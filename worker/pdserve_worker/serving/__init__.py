"""The I/O around the schedulers. All of it runs on one event loop; only steps and writes leave it."""
