# Generated from deploy/chart/templates/rbac.yaml. Edit that file, and run `make manifests`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tidecell
  namespace: tidecell
---
# Scheduling, in every namespace. This cannot create a pod, or read a Secret or a log.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tidecell-scheduler
rules:
  # The hardware, and all that uses it or waits for it.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  # A pod's affinity may select namespaces by their labels.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Volumes limit the nodes that a pod can use. A claim that waits for its first consumer is
  # given a free volume, or the node to provision one for, as kube-scheduler does it.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch, patch]
  # Where volumes can be provisioned, and how many a node can attach.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csidrivers, csinodes, csistoragecapacities, volumeattachments]
    verbs: [list, watch]
  # The devices that resource claims ask for (DRA). A claim gets a finalizer and an allocation, as
  # kube-scheduler gives them. From Kubernetes 1.36 the latter needs resourceclaims/binding too.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, deviceclasses, resourceclaimtemplates]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [list, watch, patch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status, resourceclaims/binding]
    verbs: [patch]
  # The size of a gang.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [workloads]
    verbs: [list, watch]
  # Which of a gang's pods are made only once others run, and what they will ask for.
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [list, watch]
  # A StatefulSet's queue, and whether its disruption budget could ever spare a pod.
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [list, watch]
  # The pods and template of a Deployment that a service adopts.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch]
  # Its size, with `adopt: {scale: true}`.
  - apiGroups: [apps]
    resources: [deployments/scale]
    verbs: [patch]
  # Which game servers have a match, and the Fleets that services adopt and scale.
  - apiGroups: [agones.dev]
    resources: [gameservers, fleets]
    verbs: [list, watch]
  - apiGroups: [agones.dev]
    resources: [fleets/scale]
    verbs: [patch]
  # To choose only victims whose budgets can spare them.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # To put a pod on a node, and to take it off within its budget.
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  # To say in `kubectl describe pod` why it waits or was evicted, and to label the leading server.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
# Tidecell's own jobs and services. Bind it in each namespace where they may run:
#   kubectl -n NAMESPACE create rolebinding tidecell-workloads \
#       --clusterrole tidecell-workloads --serviceaccount tidecell:tidecell
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tidecell-workloads
rules:
  # A pod for each replica.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
  # Its claim for GPUs, on a node that gives them out by DRA.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [create, delete]
  # For `tidecell logs`.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # For `tidecell exec` and `port-forward`. A WebSocket takes `get`, and from 1.35 `create` too.
  - apiGroups: [""]
    resources: [pods/exec, pods/portforward]
    verbs: [get, create]
  # The headless Service that gives replicas their DNS names.
  - apiGroups: [""]
    resources: [services]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tidecell-scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tidecell-scheduler}
subjects:
  - {kind: ServiceAccount, name: tidecell, namespace: tidecell}
---
# The token that the server shows to the node agents.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tidecell-node-token
  namespace: tidecell
rules:
  # To make it at the first start. RBAC cannot limit `create` to one name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # To read it at later ones.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [tidecell-node]
    verbs: [get]
---
# What the server keeps in its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tidecell-server
  namespace: tidecell
rules:
  # The Lease that keeps a second server off the cluster.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [tidecell]
    verbs: [get, update]
  # Configuration documents, and the annotations that say whether they were applied.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tidecell-workloads
  namespace: tidecell-jobs
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tidecell-workloads}
subjects:
  - {kind: ServiceAccount, name: tidecell, namespace: tidecell}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tidecell-node-token
  namespace: tidecell
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tidecell-node-token}
subjects:
  - {kind: ServiceAccount, name: tidecell, namespace: tidecell}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tidecell-server
  namespace: tidecell
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tidecell-server}
subjects:
  - {kind: ServiceAccount, name: tidecell, namespace: tidecell}
