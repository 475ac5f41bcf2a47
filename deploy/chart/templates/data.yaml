# The server's database and the logs of jobs. With a standby it has no database.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tidecell-state
  namespace: tidecell
  annotations:
    {{- include "tidecell.kept" . | nindent 4 }}
spec:
  accessModes: [{{ ternary "ReadWriteMany" "ReadWriteOnce" .Values.standby.enabled }}]
  {{- with .Values.state.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.state.size }}}
---
# Jobs' checkpoints, in a folder on each node. The agents carry them to a job's next nodes.
{{ include "tidecell.nodeFolder" (dict "name" "tidecell-node-checkpoints" "path" "/var/lib/tidecell/checkpoints/tidecell-jobs") }}
