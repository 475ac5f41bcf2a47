# Each stands for one of Tidecell's priorities, and preempts the lower ones in spite of its policy.
# The values keep kube-scheduler from preempting these pods for ordinary ones, and order a kubelet's
# evictions under pressure. Kubernetes lets no upgrade change a value or a policy.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: tidecell-p0
value: 4000
preemptionPolicy: Never
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: tidecell-p1
value: 3000
preemptionPolicy: Never
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: tidecell-p2
value: 2000
preemptionPolicy: Never
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: tidecell-p3
value: 1000
preemptionPolicy: Never
