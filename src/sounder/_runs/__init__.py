"""Run folders: config, metrics, checkpoints and health. Takes only dicts and arrays."""
