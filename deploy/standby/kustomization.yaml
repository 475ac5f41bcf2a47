# Two servers on PostgreSQL, of which one stands by. See docs/recovery.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: server.yaml
  - path: network.yaml
