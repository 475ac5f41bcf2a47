apiVersion: v1
kind: Namespace
metadata:
  name: tidecell
  labels:
    # The node agent needs the host's processes and cgroups.
    pod-security.kubernetes.io/enforce: privileged
---
# For the work of tenants that list no namespace. It keeps that work from the server's secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: tidecell-jobs
