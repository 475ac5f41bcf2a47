"""Tidecell on three real Ray nodes of four pretended GPUs. The tests share one server."""
