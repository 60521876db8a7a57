import os

# Tests run side by side, and threads that compete for a core slow tiny networks a hundredfold.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
