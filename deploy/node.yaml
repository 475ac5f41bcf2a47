apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tidecell-node
  namespace: tidecell
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tidecell-node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tidecell-node}
    spec:
      automountServiceAccountToken: false  # It never calls the API server.
      enableServiceLinks: false
      hostPID: true  # To tell which pod a process on a GPU belongs to.
      priorityClassName: tidecell-p0
      nodeSelector: {kubernetes.io/os: linux}
      # Where NVIDIA's is not the default runtime, add `runtimeClassName: nvidia`.
      tolerations:
        - {operator: Exists}  # Work may tolerate any taint, and needs an agent where it runs.
      containers:
        - name: main
          image: tidecell
          command:
            - tidecell
            - node
            - --name=$(NODE_NAME)
            - --host=0.0.0.0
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
          resources:
            requests: {cpu: 50m, memory: 128Mi}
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
---
# Jobs' checkpoints, in a folder on each node. The agents carry them to a job's next nodes.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: tidecell-node-checkpoints.tidecell-jobs
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  capacity: {storage: 1Ti}  # Kubernetes needs a size, but enforces none for a host path.
  claimRef: {name: tidecell-node-checkpoints, namespace: tidecell-jobs}
  hostPath: {path: /var/lib/tidecell/checkpoints/tidecell-jobs, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tidecell-node-checkpoints
  namespace: tidecell-jobs
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  resources:
    requests: {storage: 1Ti}
  volumeName: tidecell-node-checkpoints.tidecell-jobs
---
# The token travels in plain HTTP, so only the server may reach an agent.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tidecell-node
  namespace: tidecell
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tidecell-node}
  policyTypes: [Ingress]
  ingress:
    # For a server outside the cluster, add its address as an ipBlock.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tidecell}
      ports:
        - {port: 9471}
