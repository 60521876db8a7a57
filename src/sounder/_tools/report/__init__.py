"""`sounder report`: one page about runs and searches."""
