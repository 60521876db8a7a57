"""Networks over one flat parameter vector, on the compiled path and the autograd path, and the Agent."""
