"""The boundary with environments: making, batching, autoreset, spaces and masks are settled here, once."""
