"""Volume claims: the nodes that they allow, and binding those that wait for a consumer."""
