"""What happens to a workload and its replicas, from submission to exit.

`transitions` says what may happen, and records it. The other modules decide when: `queueing`,
`launching`, `evicting`, `stopping` and `exits` for a job, `services` and `readiness` for a
service, and `nodes`, `draining`, `colocation` and `windows` when its surroundings change.
"""
