{{- define "tidecell.image" -}}
{{- with .Values.image -}}
{{- $version := ternary (print "@" .digest) (print ":" (.tag | default $.Chart.AppVersion)) (ne .digest "") -}}
image: {{ print .repository $version | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end -}}
{{- end -}}

{{/* Annotations that make Helm, Argo CD and Flux leave an object when they uninstall or prune. */}}
{{- define "tidecell.kept" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
kustomize.toolkit.fluxcd.io/prune: disabled
{{- end -}}

{{- define "tidecell.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* The selector of the pod that serves. */}}
{{- define "tidecell.leader" -}}
{app.kubernetes.io/name: tidecell{{ if .Values.standby.enabled }}, tidecell.io/leader: "true"{{ end }}}
{{- end -}}

{{- define "tidecell.scheme" -}}
{{ ternary "http" "https" .Values.api.behindProxy }}
{{- end -}}

{{/* A folder on each node, which pods in tidecell-jobs mount by a claim of the given name. */}}
{{- define "tidecell.nodeFolder" -}}
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ .name }}.tidecell-jobs
  annotations:
    {{- include "tidecell.kept" . | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  capacity: {storage: 1Ti}  # Kubernetes needs a size, but enforces none for a host path.
  claimRef: {name: {{ .name }}, namespace: tidecell-jobs}
  hostPath: {path: {{ .path }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .name }}
  namespace: tidecell-jobs
  annotations:
    {{- include "tidecell.kept" . | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  resources:
    requests: {storage: 1Ti}
  volumeName: {{ .name }}.tidecell-jobs
{{- end -}}
