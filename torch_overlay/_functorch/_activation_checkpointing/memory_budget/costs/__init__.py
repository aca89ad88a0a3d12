"""What one op costs, in time and in scratch memory."""
