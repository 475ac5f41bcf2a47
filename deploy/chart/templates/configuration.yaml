{{- /* With no documents there is no ConfigMap, so an upgrade that forgets its values deletes no tenant. */ -}}
{{- with .Values.configuration }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidecell-configuration
  namespace: tidecell
  labels: {tidecell.io/configuration: "true"}
data:
  {{- if kindIs "string" . }}
  configuration.yaml: |2
    {{- trimSuffix "\n" . | nindent 4 }}
  {{- else }}
  configuration.yaml: |
    {{- range . }}
    ---
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
{{- end }}
