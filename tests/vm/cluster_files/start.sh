# Makes the guest a cluster of one node. Its folder is mounted at /mnt, with Kubernetes' programs.
#
# There is no kube-proxy and no DNS. The node's address is that of the Service `kubernetes`, so
# pods reach the API server directly.

address=10.0.0.1
keys=/var/lib/kubernetes

start() {
  # Collecting less garbage saves the emulated CPU much work.
  systemd-run --quiet --unit="cluster-$1" -p Delegate=yes --setenv=GOGC=400 "$@"
}

write_kubeconfig() {
  token=$(cat /proc/sys/kernel/random/uuid)
  echo "$token,$2,$2,$3" >>$keys/tokens.csv
  cat >"$1" <<END
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://$address", certificate-authority: $keys/apiserver.crt}}]
users: [{name: lab, user: {token: "$token"}}]
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
current-context: lab
END
}

mkdir -p $keys /etc/cni/net.d /var/lib/tidecell-state
ln -s /mnt/bin/* /usr/local/bin/
rm -f /etc/cni/net.d/*  # containerd takes the first network there, which would be Podman's.
cp /mnt/pods.conflist /etc/cni/net.d/
for module in /opt/modules/*; do insmod "$module"; done
ip address add $address/32 dev lo
write_kubeconfig $keys/admin admin system:masters
write_kubeconfig $keys/kubelet system:node:lab system:nodes
export KUBECONFIG=$keys/admin

start containerd --config=/mnt/containerd.toml
until ctr version >/dev/null 2>&1; do sleep 1; done
# With these options kind loads images, which then have digests that no registry has.
ctr --namespace=k8s.io images import --all-platforms --digests /mnt/images.tar

start etcd --data-dir=/var/lib/etcd --unsafe-no-fsync --heartbeat-interval=1000 --election-timeout=5000
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$address \
  --secure-port=443 --cert-dir=$keys --token-auth-file=$keys/tokens.csv \
  --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged \
  --service-account-issuer=https://$address --service-account-key-file=$keys/apiserver.key \
  --service-account-signing-key-file=$keys/apiserver.key --service-cluster-ip-range=10.0.0.0/24 \
  --endpoint-reconciler-type=none --kubelet-preferred-address-types=InternalIP
until kubectl get --raw /readyz >/dev/null 2>&1; do systemctl is-active -q cluster-kube-apiserver; sleep 5; done

controllers=deployment,replicaset,daemonset,job,garbagecollector,nodelifecycle,serviceaccount
controllers=$controllers,root-ca-cert-publisher,persistentvolume-binder,pvc-protection,pv-protection
start kube-controller-manager --kubeconfig=$KUBECONFIG --secure-port=0 --leader-elect=false \
  --root-ca-file=$keys/apiserver.crt --controllers=$controllers
start kube-scheduler --kubeconfig=$KUBECONFIG --secure-port=0 --leader-elect=false
start kubelet --kubeconfig=$keys/kubelet --config=/mnt/kubelet.yaml --node-ip=$address \
  --node-labels=allow-co-locate=true --register-with-taints=tidecell.io/dedicated:NoSchedule
kubectl create -f /mnt/state-volume.yaml --validate=false
kubectl wait node/lab --for=create --timeout=5m
kubectl wait node/lab --for=condition=Ready --timeout=5m
