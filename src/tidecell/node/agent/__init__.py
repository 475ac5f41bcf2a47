"""The agent on a Kubernetes node, which measures and holds pods that the kubelet started."""
