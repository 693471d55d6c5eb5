"""The reference on images: its processor, its tower, and its decoder on given embeddings."""
