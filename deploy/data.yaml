# Generated from deploy/chart/templates/data.yaml. Edit that file, and run `make manifests`.
# Jobs' checkpoints, in a folder on each node. The agents carry them to a job's next nodes.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: tidecell-node-checkpoints.tidecell-jobs
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  capacity: {storage: 1Ti}  # Kubernetes needs a size, but enforces none for a host path.
  claimRef: {name: tidecell-node-checkpoints, namespace: tidecell-jobs}
  hostPath: {path: /var/lib/tidecell/checkpoints/tidecell-jobs, type: DirectoryOrCreate}
---
# The server's database and the logs of jobs. With a standby it has no database.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tidecell-state
  namespace: tidecell
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: "20Gi"}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tidecell-node-checkpoints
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
  volumeName: tidecell-node-checkpoints.tidecell-jobs
