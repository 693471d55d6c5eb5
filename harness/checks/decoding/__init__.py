"""Generated text: greedy output, stopping and beam search."""
