"""What the server does for running services: probes, samples and routes."""
