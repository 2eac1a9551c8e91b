"""Connects the schedulers to routers and peers, on one event loop. Only steps and writes leave it."""
