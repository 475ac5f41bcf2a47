# Generated from deploy/chart/templates/network.yaml. Edit that file, and run `make manifests`.
# A kubelet's probes come from the pod's own node, which no policy keeps out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tidecell
  namespace: tidecell
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tidecell}
  policyTypes: [Ingress]
  ingress:
    - from: [{"namespaceSelector":{}}]
      ports:
        - {port: 9470}
    # The gateway's ports are all but Tidecell's own.
    - from: [{"namespaceSelector":{}}]
      ports:
        - {port: 1, endPort: 9469}
        - {port: 9473, endPort: 65535}
        - {port: 1, endPort: 65535, protocol: UDP}
---
# The token travels in plain HTTP, so only the server may reach an agent. An agent calls nobody.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tidecell-node
  namespace: tidecell
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tidecell-node}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tidecell}
      ports:
        - {port: 9471}
---
# The API, the console and /metrics.
apiVersion: v1
kind: Service
metadata:
  name: tidecell
  namespace: tidecell
  labels: {app.kubernetes.io/name: tidecell, app.kubernetes.io/component: api}
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: tidecell}
  ports:
    - name: api
      port: 443
      targetPort: api
      appProtocol: https
---
# The gateway has a port for each of Tidecell's services, and only a headless Service reaches all.
apiVersion: v1
kind: Service
metadata:
  name: tidecell-gateway
  namespace: tidecell
  labels: {app.kubernetes.io/name: tidecell, app.kubernetes.io/component: gateway}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: tidecell}
