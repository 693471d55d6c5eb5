"""Sources of weights, their pairing with the reference's tensors, and one judge for every engine."""
