"""The engine that is the readable reference, the fallback, and the one for GPUs."""
