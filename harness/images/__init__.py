"""Images as inputs: those that are drawn, the user's, and what an engine makes of them."""
