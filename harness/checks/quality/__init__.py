"""What a precision costs, and the user's limits on that."""
