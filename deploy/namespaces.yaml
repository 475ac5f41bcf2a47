# Generated from deploy/chart/templates/namespaces.yaml. Edit that file, and run `make manifests`.
apiVersion: v1
kind: Namespace
metadata:
  name: tidecell
  labels:
    # The node agent needs the host's processes and cgroups.
    pod-security.kubernetes.io/enforce: privileged
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
---
# For the work of tenants that list no namespace. It keeps that work from the server's secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: tidecell-jobs
  labels:
    # No pod here may be privileged, or use the host's files, network or processes.
    pod-security.kubernetes.io/enforce: baseline
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
---
# Each node's cache of datasets. Pod Security lets pods mount a claim, but not the host path.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: tidecell-datasets.tidecell-jobs
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  capacity: {storage: 1Ti}  # Kubernetes needs a size, but enforces none for a host path.
  claimRef: {name: tidecell-datasets, namespace: tidecell-jobs}
  hostPath: {path: /var/lib/tidecell/datasets, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tidecell-datasets
  namespace: tidecell-jobs
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  resources:
    requests: {storage: 1Ti}
  volumeName: tidecell-datasets.tidecell-jobs
