"""Do the defaults learn tasks that they were not tuned on? See `__main__`."""
