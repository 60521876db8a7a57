"""Black-box search over discrete choices with a REINFORCE controller."""
