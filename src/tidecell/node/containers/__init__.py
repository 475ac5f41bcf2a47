"""Running replicas in images, by way of Podman."""
