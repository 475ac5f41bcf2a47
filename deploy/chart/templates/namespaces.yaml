{{- /* Helm cannot make the namespace that holds the release's own record. */ -}}
{{- if ne .Release.Namespace "tidecell" }}
apiVersion: v1
kind: Namespace
metadata:
  name: tidecell
  labels:
    # The node agent needs the host's processes and cgroups.
    pod-security.kubernetes.io/enforce: privileged
  annotations:
    {{- include "tidecell.kept" . | nindent 4 }}
---
{{- end }}
# For the work of tenants that list no namespace. It keeps that work from the server's secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: tidecell-jobs
  labels:
    # No pod here may be privileged, or use the host's files, network or processes.
    pod-security.kubernetes.io/enforce: baseline
  annotations:
    {{- include "tidecell.kept" . | nindent 4 }}
---
# Each node's cache of datasets. Pod Security lets pods mount a claim, but not the host path.
{{ include "tidecell.nodeFolder" (dict "name" "tidecell-datasets" "path" "/var/lib/tidecell/datasets") }}
