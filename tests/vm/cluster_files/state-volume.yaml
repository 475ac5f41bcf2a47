# For the server's claim, since the guest has no provisioner.
apiVersion: v1
kind: PersistentVolume
metadata: {name: state}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 100Gi}
  local: {path: /var/lib/tidecell-state}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [lab]}]
