"""Running a `CompiledEnv` as machine code."""
