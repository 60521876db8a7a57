"""The built-in algorithms, one short file each. They use only the public names of `sounder.learning`."""
