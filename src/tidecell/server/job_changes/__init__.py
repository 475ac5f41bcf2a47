"""Updating, holding, releasing, rerunning and cancelling the jobs that a request selects."""
