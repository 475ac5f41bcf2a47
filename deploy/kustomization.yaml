apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespaces.yaml
  - priorities.yaml
  - rbac.yaml
  - server.yaml
  - node.yaml
