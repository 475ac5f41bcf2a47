# Generated from deploy/chart/templates/server.yaml. Edit that file, and run `make manifests`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidecell
  namespace: tidecell
  labels: {app.kubernetes.io/name: tidecell}
spec:
  replicas: 1  # With SQLite there can be only one.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: tidecell}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tidecell}
    spec:
      serviceAccountName: tidecell
      # Nothing makes room while the server is down, so kube-scheduler must preempt for it.
      priorityClassName: system-cluster-critical
      enableServiceLinks: false  # The Service called tidecell would set TIDECELL_ variables.
      nodeSelector: {"kubernetes.io/os":"linux"}
      # Not every taint, or the pod would return to a node that is being drained.
      tolerations:
        - {key: tidecell.io/dedicated, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
      affinity:
        nodeAffinity:
          # On a GPU node it would break a cell that a guarantee may need whole.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: nvidia.com/gpu.count, operator: DoesNotExist}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # Or each start would open the token to the group.
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The certificate is kept with the state, so that clients go on trusting it, in a folder
        # for its set of names. Of two pods that make one at once, only the first can rename it.
        - name: certificate
          image: "tidecell:0.2.0.dev0"
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            - |
              kept=$TLS-e3b051c4
              if [ ! -d "$kept" ]; then
                  new=`mktemp -d "$TLS.XXXXXX"`
                  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 \
                      -subj /CN=tidecell -addext basicConstraints=critical,CA:FALSE \
                      -addext subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:tidecell,DNS:tidecell.tidecell,DNS:tidecell.tidecell.svc,DNS:tidecell.tidecell.svc.cluster.local \
                      -out "$new/tls.crt" -keyout "$new/tls.key"
                  mv -T "$new" "$kept" || rm -r "$new"
              fi
              ln -sfT "${kept##*/}" "$TLS"
          env:
            - {name: TLS, value: /var/lib/tidecell/tls}
          resources: {"requests":{"cpu":"500m","memory":"1Gi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tidecell}
      containers:
        - name: main
          image: "tidecell:0.2.0.dev0"
          imagePullPolicy: IfNotPresent
          command:
            - tidecell
            - up
            - --backend=kubernetes
            - --no-link
            - "--gateway-host=0.0.0.0"
            - "--host=0.0.0.0"
            - --port=9470
            - --health-port=9472
            - --tls-cert=/var/lib/tidecell/tls/tls.crt
            - --tls-key=/var/lib/tidecell/tls/tls.key
            - --allow-host=tidecell
            - --allow-host=tidecell.tidecell
            - --allow-host=tidecell.tidecell.svc
            - --allow-host=tidecell.tidecell.svc.cluster.local
          env:
            # Inside the volume, because the server must own its state folder.
            - {name: TIDECELL_STATE, value: /var/lib/tidecell/state}
          ports:
            - {name: api, containerPort: 9470}
            - {name: health, containerPort: 9472}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 10
          resources: {"requests":{"cpu":"500m","memory":"1Gi"}}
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
