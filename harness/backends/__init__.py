"""How a backend is found, held to its protocol, and sent a golden's inputs."""
