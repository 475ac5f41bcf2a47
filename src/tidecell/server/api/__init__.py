"""The HTTP API: its routes, their bodies, and the writer's steps behind them."""
