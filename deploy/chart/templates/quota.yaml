# Some clusters, such as GKE's, admit critical pods outside kube-system only under such a quota.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: tidecell-critical-pods
  namespace: tidecell
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-cluster-critical, system-node-critical]
