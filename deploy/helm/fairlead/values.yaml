image:
  repository: fairlead
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# gateway, ipam, lbm and firewall. Turn them off to install the shim alone.
services:
  enabled: true
  replicas: 2
  # A Secret with the files that `fairlead secrets` writes.
  secret: fairlead-secrets
  # A Secret whose key `url` holds a Postgres URL.
  databaseSecret: fairlead-database
  # A Secret with a clouds.yaml, and any files that it names, which appear in /etc/fairlead/clouds.
  cloudsSecret: ""
  # The host:port of a `fairlead serve host` that runs outside the cluster.
  hostCloud: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# The Service in front of the gateway.
gateway:
  type: ClusterIP
  port: 7443
  # For the type NodePort. Kubernetes picks one if 0.
  nodePort: 0
  annotations: {}

# Balancer machines in OpenStack.
agents:
  # The host:port at which they reach the gateway.
  gateway: ""
  # A network that they get a port on to do so. Their default network if empty.
  network: ""
  image: ""
  flavor: ""

# The shim, which serves this cluster's Services, Nodes and custom resources.
kube:
  enabled: true
  replicas: 2
  # Unique in the project. `local` if empty, which only a shim with the services beside it may be.
  clusterId: ""
  # Give Services of type LoadBalancer a balancer on this network.
  network: ""
  # Also take Services that name no loadBalancerClass.
  defaultClass: false
  # Give Nodes their podCIDRs. The shim, gateway and ipam then run on the nodes' own network,
  # at most one of each on a node.
  allocateNodeCidrs: false
  # Open the node ports behind Ingresses of these classes to these CIDRs.
  ingressClasses: []
  ingressSourceRanges: []
  extraArgs: []
  # Set these if the `kubernetes` Service works only once Nodes have their podCIDRs.
  apiServer: {host: "", port: 6443}
  # For the shim alone: the gateway's host:port.
  address: ""
  # A Secret with the keys `token`, an editor's, and `ca.crt`. If empty, a Job applies `project` and makes a token.
  credentialsSecret: ""
  project:
    name: default
    spec:
      clouds: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# A balancer for an ingress controller. It shares its machines with the cluster's other Services.
ingressBalancer:
  enabled: false
  # The controller's namespace, and its pods' labels.
  namespace: ""
  selector: {}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: https, port: 443, targetPort: https}
  externalTrafficPolicy: Local
  annotations: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may read metrics.
  metricsFrom: []

# For every pod.
env: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
