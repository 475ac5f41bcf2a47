# The API, the console and /metrics.
apiVersion: v1
kind: Service
metadata:
  name: tidecell
  namespace: tidecell
  labels: {app.kubernetes.io/name: tidecell, app.kubernetes.io/component: api}
  {{- with .Values.api.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.api.service.type }}
  selector: {{ include "tidecell.leader" $ }}
  ports:
    - name: api
      port: {{ ternary 80 443 .Values.api.behindProxy }}
      targetPort: api
      appProtocol: {{ include "tidecell.scheme" . }}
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
  selector: {{ include "tidecell.leader" $ }}
{{- with .Values.gateway.service }}
{{- if or .ports .udpPorts }}
---
apiVersion: v1
kind: Service
metadata:
  name: tidecell-gateway-ports
  namespace: tidecell
  labels: {app.kubernetes.io/name: tidecell, app.kubernetes.io/component: gateway}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .type }}
  selector: {{ include "tidecell.leader" $ }}
  ports:
    {{- range .ports }}
    - {name: tcp-{{ int . }}, port: {{ int . }}}
    {{- end }}
    {{- range .udpPorts }}
    - {name: udp-{{ int . }}, port: {{ int . }}, protocol: UDP}
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
---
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
  {{- /* A rule whose `from` is empty would admit everyone, so it is left out. */}}
  {{- if or .api .gateway }}
  ingress:
  {{- end }}
    {{- with .api }}
    - from: {{ toJson . }}
      ports:
        - {port: 9470}
    {{- end }}
    {{- with .gateway }}
    # The gateway's ports are all but Tidecell's own.
    - from: {{ toJson . }}
      ports:
        - {port: 1, endPort: 9469}
        - {port: 9473, endPort: 65535}
        - {port: 1, endPort: 65535, protocol: UDP}
    {{- end }}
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
        {{- range .agent }}
        - {{ toJson . }}
        {{- end }}
      ports:
        - {port: 9471}
{{- end }}
{{- end }}
