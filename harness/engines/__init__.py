"""What is particular to each library that runs models."""
