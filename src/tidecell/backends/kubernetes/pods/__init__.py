"""Making, binding, following and evicting pods."""
