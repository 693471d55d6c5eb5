"""Cases over library versions: environments, the matrix, and bisection."""
