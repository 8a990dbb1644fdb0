"""What one trace of a loop body shows about its iterations."""
