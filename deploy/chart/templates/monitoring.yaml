{{- $labels := merge (dict "app.kubernetes.io/name" "tidecell") .Values.monitoring.labels }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tidecell
  namespace: tidecell
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tidecell, app.kubernetes.io/component: api}
  endpoints:
    - port: api
      path: /metrics
      scheme: {{ include "tidecell.scheme" $ }}
      interval: {{ .interval }}
      honorLabels: true  # Or the label `service` would name this Service, and not Tidecell's.
      authorization:
        credentials: {name: {{ quote .secretName }}, key: token}
      {{- if not $.Values.api.behindProxy }}
      tlsConfig:
        serverName: {{ quote .serverName }}
        ca:
          secret: {name: {{ quote .secretName }}, key: ca.crt}
      {{- end }}
      relabelings:
        # A server that is starting refuses connections, and would show as a target that is down.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_ready], regex: "true"}
{{- end }}
{{- end }}
{{- if .Values.monitoring.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tidecell
  namespace: tidecell
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidecell-dashboard
  namespace: tidecell
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  tidecell.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
