apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tidecell-state
  namespace: tidecell
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}  # Most of it is for the logs of jobs.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidecell
  namespace: tidecell
spec:
  # With SQLite there can be only one. The component in standby/ adds another.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: tidecell}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tidecell}
    spec:
      serviceAccountName: tidecell
      priorityClassName: tidecell-p0
      enableServiceLinks: false  # A Service called tidecell would set TIDECELL_ variables.
      nodeSelector: {kubernetes.io/os: linux}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # Or each start would open the token to the group.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: tidecell
          command: [tidecell, up, --backend, kubernetes, --gateway-host, 0.0.0.0, --no-link]
          env:
            # Inside the volume, because the server must own its state folder.
            - {name: TIDECELL_STATE, value: /var/lib/tidecell/state}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tidecell}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: tidecell-state}
        - name: tmp
          emptyDir: {}
