apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tidecell-state
  namespace: tidecell
spec:
  accessModes: [ReadWriteMany]  # It holds only the logs of jobs, which both must reach.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidecell
  namespace: tidecell
spec:
  replicas: 2
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: tidecell}
      initContainers:
        - name: state
          image: tidecell
          command:
            - sh
            - -ec
            - |
              umask 077
              mkdir -p "$TIDECELL_STATE" "$SHARED/jobs"
              ln -sfn "$SHARED/jobs" "$TIDECELL_STATE/jobs"
              echo "$TOKEN" > "$TIDECELL_STATE/token"
          env:
            - {name: TIDECELL_STATE, value: /var/lib/own/state}
            - {name: SHARED, value: /var/lib/tidecell}
            - name: TOKEN
              valueFrom: {secretKeyRef: {name: tidecell-server, key: token}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: own, mountPath: /var/lib/own}
            - {name: state, mountPath: /var/lib/tidecell}
      containers:
        - name: main
          env:
            - {name: TIDECELL_STATE, value: /var/lib/own/state}
            - name: TIDECELL_DATABASE
              valueFrom: {secretKeyRef: {name: tidecell-server, key: database}}
          # Only the leader is ready, so `kubectl exec` and any Service reach that one.
          readinessProbe:
            exec: {command: [tidecell, get, settings]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          volumeMounts:
            - {name: own, mountPath: /var/lib/own}
      volumes:
        - name: own
          emptyDir: {}
