"""The names that Tidecell reads from and writes to Kubernetes objects."""

SCHEDULER = "tidecell"
HOME = "tidecell"  # The namespace of the server and the agents.
JOBS_NAMESPACE = "tidecell-jobs"
PREFIX = "tidecell.io/"
PRIORITY_CLASS_PREFIX = "tidecell-"
STAND_IN = "stand-in/"  # It begins the name and uid of a pod that has yet to be made.

# On nodes.
POOL = "tidecell.io/pool"
RACK = "tidecell.io/rack"
TYPE = "tidecell.io/type"
DEDICATED = "tidecell.io/dedicated"
HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
NVIDIA_GPU = "nvidia.com/gpu"
CLIQUE = "nvidia.com/gpu.clique"

# On namespaces.
POD_SECURITY = "pod-security.kubernetes.io/enforce"
SERVICE_ACCOUNTS = "tidecell.io/service-accounts"

# Claims, in each namespace where Tidecell's own pods run.
SHARED_CHECKPOINTS = "tidecell-checkpoints"
NODE_CHECKPOINTS = "tidecell-node-checkpoints"
DATASETS = "tidecell-datasets"
CLAIMS = (SHARED_CHECKPOINTS, NODE_CHECKPOINTS, DATASETS)

# On pods, from users.
TENANT = "tidecell.io/tenant"
PRIORITY = "tidecell.io/priority"
ONLINE = "tidecell.io/online"
BORROW = "tidecell.io/borrow"
STRATEGY = "tidecell.io/strategy"
WITHIN = "tidecell.io/within"
SEGMENT = "tidecell.io/segment"
SEGMENT_WITHIN = "tidecell.io/segment-within"
POD_GROUP = "tidecell.io/pod-group"
MIN_AVAILABLE = "tidecell.io/min-available"
VOLCANO_GROUP = "scheduling.k8s.io/group-name"
GPU = "tidecell.io/gpu"
GPU_MEMORY = "tidecell.io/gpu-memory"

# On pods, from Tidecell.
GPUS = "tidecell.io/gpus"
MANAGED = {"app.kubernetes.io/managed-by": "tidecell"}
WORKLOAD = "tidecell.io/workload"
ROLE = "tidecell.io/role"
OWNER = "tidecell.io/owner"  # The identity of the store that made it.
ATTEMPT = "tidecell.io/attempt"
BOOKED = "tidecell.io/booked"  # Thousandths of a CPU, and bytes of memory.
DATASET = "tidecell.io/dataset"
RUNNER = "tidecell.io/runner"
MAIN_CONTAINER = "main"
VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"
