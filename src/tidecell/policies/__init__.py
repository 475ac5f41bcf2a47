"""How much should run: forecasts, scaling, events' plans, rollouts and interference."""
