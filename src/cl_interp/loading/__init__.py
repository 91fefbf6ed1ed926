"""Loading a study's models, and reading its inputs."""
