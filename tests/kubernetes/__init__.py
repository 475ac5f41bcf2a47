"""A package, so that its tests share a control plane that ends with them."""
