kind: Settings
resize_cooldown: 0
---
kind: Job
name: train
command: torchrun train.py $OPTIONS
replicas: 1..3
resources: {gpu: 1, cpu: 0.1}
---
kind: Service
name: lobby
tier: gold
command: python3 -m http.server --bind $TIDECELL_HOST $PORT
replicas: 0..2
autoscale: false
drain: 0
resources: {gpu: 1, cpu: 0.1}
