"""Living in a process that nobody attends: its output may go away, and a scheduler may signal it."""
