"""The golden and its parts, sketches and noise, and the container that they are stored in."""
