"""One layer compressed from its weight and the statistics of its inputs."""
