"""From a spec to Kubernetes objects. Nothing here does I/O."""
