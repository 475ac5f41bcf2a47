"""What the engine knows: hardware, tenants, workloads, and the indexes over them."""
