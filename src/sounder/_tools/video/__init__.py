"""`sounder watch`: an agent's episodes in a window, a terminal or a file."""
