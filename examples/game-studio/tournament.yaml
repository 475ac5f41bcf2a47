# A match server for each player. Its bot asks `opponent` for its moves.
kind: Service
name: match
tenant: studio/bots
command: [python3, match.py]
version: spring
resources: {cpu: 0.01, memory: 64Mi}
replicas: 1..3
sessions: {per_replica: 1, spare: 1, max_length: 10m}
gateway: false
drain: 0
forecast: false
rollout: {step: 100%, step_time: 0}
---
kind: Job
name: tournament
tenant: studio/analytics
command: [python3, tournament.py]
resources: {cpu: 0.01, memory: 64Mi}
