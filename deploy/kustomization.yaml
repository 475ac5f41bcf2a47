# Apply namespaces.yaml and data.yaml first. They are left out here, so that
# `kubectl delete -k` deletes no data. See docs/kubernetes-install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - priorities.yaml
  - quota.yaml
  - rbac.yaml
  - server.yaml
  - node.yaml
  - network.yaml
