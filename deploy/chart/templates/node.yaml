apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tidecell-node
  namespace: tidecell
  labels: {app.kubernetes.io/name: tidecell-node}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tidecell-node}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tidecell-node}
    spec:
      automountServiceAccountToken: false  # It never calls the API server.
      enableServiceLinks: false
      hostPID: true  # To tell which pod a process on a GPU belongs to.
      priorityClassName: system-node-critical  # So that it starts on a node that is full.
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector | toJson }}
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      tolerations:
        - {operator: Exists}  # Work may tolerate any taint, and needs an agent where it runs.
      containers:
        - name: main
          {{- include "tidecell.image" . | nindent 10 }}
          command:
            - tidecell
            - node
            - --name=$(NODE_NAME)
            - {{ print "--host=" .Values.bindAddress | quote }}
            - --port=9471
            - --token-file=/etc/tidecell/token
            - --cgroup-root=/host/cgroup
            - --checkpoints=/host/checkpoints
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # NVML for every GPU, without taking one or being able to compute on it.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: agent, containerPort: 9471}
          # It stops a rollout of agents that cannot start.
          readinessProbe:
            tcpSocket: {port: agent}
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            # It writes other pods' cgroup files, and reads their processes' counters.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: token, mountPath: /etc/tidecell, readOnly: true}
            - {name: cgroups, mountPath: /host/cgroup}
            - {name: checkpoints, mountPath: /host/checkpoints}
      volumes:
        # The server makes it, so these pods start after the server's first start.
        - name: token
          secret: {secretName: tidecell-node}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: checkpoints
          hostPath: {path: /var/lib/tidecell/checkpoints, type: DirectoryOrCreate}
