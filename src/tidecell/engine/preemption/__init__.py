"""Evicting: who may be stopped (`policy`), and the fewest of them that make room (`selector`).

`victims` applies the two to a claimant's cells or pool, `bind` to the loans on the hardware behind
its seats, and `limits` to the limits that it shares.
"""
