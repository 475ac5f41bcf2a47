{{- $api := .Values.api }}
{{- $standby := .Values.standby.enabled }}
{{- if and $api.behindProxy $api.tlsSecretName }}
{{- fail "api.behindProxy serves plain HTTP, so it cannot go with api.tlsSecretName" }}
{{- end }}
{{- $selfSigned := not (or $api.behindProxy $api.tlsSecretName) }}
{{- $names := list "tidecell" "tidecell.tidecell" "tidecell.tidecell.svc" "tidecell.tidecell.svc.cluster.local" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidecell
  namespace: tidecell
  labels: {app.kubernetes.io/name: tidecell}
spec:
  {{- if $standby }}
  replicas: 2
  {{- else }}
  replicas: 1  # With SQLite there can be only one.
  {{- end }}
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: tidecell}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tidecell}
      {{- with .Values.server.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: tidecell
      # Nothing makes room while the server is down, so kube-scheduler must preempt for it.
      priorityClassName: system-cluster-critical
      enableServiceLinks: false  # The Service called tidecell would set TIDECELL_ variables.
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.server.nodeSelector | toJson }}
      # Not every taint, or the pod would return to a node that is being drained.
      tolerations:
        - {key: tidecell.io/dedicated, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        {{- range .Values.server.tolerations }}
        - {{ toJson . }}
        {{- end }}
      affinity:
        nodeAffinity:
          # On a GPU node it would break a cell that a guarantee may need whole.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: nvidia.com/gpu.count, operator: DoesNotExist}]
        {{- if $standby }}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: tidecell}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # Or each start would open the token to the group.
        seccompProfile: {type: RuntimeDefault}
      {{- if or $standby $selfSigned }}
      initContainers:
      {{- end }}
        {{- if $standby }}
        - name: state
          {{- include "tidecell.image" . | nindent 10 }}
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
              valueFrom: {secretKeyRef: {name: {{ quote .Values.standby.secretName }}, key: token}}
          resources: {{ toJson .Values.server.resources }}
          securityContext:
            {{- include "tidecell.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: own, mountPath: /var/lib/own}
            - {name: state, mountPath: /var/lib/tidecell}
        {{- end }}
        {{- if $selfSigned }}
        {{- $subjects := list }}
        {{- range concat $names (list "localhost" "127.0.0.1") $api.hosts | uniq | sortAlpha }}
        {{- $subjects = append $subjects (print (regexMatch "^[0-9.]+$" . | ternary "IP:" "DNS:") .) }}
        {{- end }}
        # The certificate is kept with the state, so that clients go on trusting it, in a folder
        # for its set of names. Of two pods that make one at once, only the first can rename it.
        - name: certificate
          {{- include "tidecell.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              kept=$TLS-{{ join "," $subjects | sha256sum | trunc 8 }}
              if [ ! -d "$kept" ]; then
                  new=`mktemp -d "$TLS.XXXXXX"`
                  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 \
                      -subj /CN=tidecell -addext basicConstraints=critical,CA:FALSE \
                      -addext subjectAltName={{ join "," $subjects }} \
                      -out "$new/tls.crt" -keyout "$new/tls.key"
                  mv -T "$new" "$kept" || rm -r "$new"
              fi
              ln -sfT "${kept##*/}" "$TLS"
          env:
            - {name: TLS, value: /var/lib/tidecell/tls}
          resources: {{ toJson .Values.server.resources }}
          securityContext:
            {{- include "tidecell.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tidecell}
        {{- end }}
      containers:
        - name: main
          {{- include "tidecell.image" . | nindent 10 }}
          command:
            - tidecell
            - up
            - --backend=kubernetes
            - --no-link
            - {{ print "--gateway-host=" .Values.bindAddress | quote }}
            - {{ print "--host=" .Values.bindAddress | quote }}
            - --port=9470
            - --health-port=9472
            {{- if $api.behindProxy }}
            - --behind-proxy
            {{- else }}
            {{- $tls := ternary "/var/lib/tidecell/tls" "/etc/tidecell/tls" $selfSigned }}
            - --tls-cert={{ $tls }}/tls.crt
            - --tls-key={{ $tls }}/tls.key
            {{- end }}
            {{- range concat $names $api.hosts }}
            - --allow-host={{ . }}
            {{- end }}
          env:
            {{- if $standby }}
            - {name: TIDECELL_STATE, value: /var/lib/own/state}
            - name: TIDECELL_DATABASE
              valueFrom: {secretKeyRef: {name: {{ quote .Values.standby.secretName }}, key: database}}
            # The leader labels its pod, and the Services select that label.
            - name: TIDECELL_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- else }}
            # Inside the volume, because the server must own its state folder.
            - {name: TIDECELL_STATE, value: /var/lib/tidecell/state}
            {{- end }}
            {{- range .Values.server.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.server.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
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
            {{- if $standby }}
            # A standby is ready too, or a rollout would never finish.
            httpGet: {path: "/readyz?standby=ok", port: health}
            {{- else }}
            httpGet: {path: /readyz, port: health}
            {{- end }}
            periodSeconds: 2
            timeoutSeconds: 10
          resources: {{ toJson .Values.server.resources }}
          securityContext:
            {{- include "tidecell.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tidecell}
            - {name: tmp, mountPath: /tmp}
            {{- if $standby }}
            - {name: own, mountPath: /var/lib/own}
            {{- end }}
            {{- if $api.tlsSecretName }}
            - {name: tls, mountPath: /etc/tidecell/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: tidecell-state}
        - name: tmp
          emptyDir: {}
        {{- if $standby }}
        - name: own
          emptyDir: {}
        {{- end }}
        {{- with $api.tlsSecretName }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
