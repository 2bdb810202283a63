# What may connect to the pods of raycluster.yaml and rayservice.yaml. All the ports are TCP.
# It has not run on Kubernetes: see docs/reference/kubernetes.md.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray-pg-resize
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: ray-pg-resize
  policyTypes: [Ingress]
  ingress:
    # The head and the workers.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: ray-pg-resize
      ports:
        - port: 6379 # The GCS.
        - port: 6701 # The raylet's node manager, which the broker calls too.
        - port: 6702 # The object manager.
        - port: 6703 # The runtime environment agent.
        - port: 6704 # The dashboard agent's gRPC.
        - port: 6710 # RAY_PG_RESIZE_PORT.
        - port: 6711 # RAY_PG_RESIZE_BROKER_PORT.
        - port: 8000 # Serve's HTTP.
        - port: 8265 # The dashboard, which has the state API.
        - port: 52365 # The dashboard agent's HTTP.
        - {port: 10002, endPort: 19999} # Workers and drivers.
        # Gloo, NCCL and Serve's gRPC between replicas let the kernel choose their ports. This is
        # Linux's default net.ipv4.ip_local_port_range.
        - {port: 32768, endPort: 60999}

    # KubeRay's operator deploys applications through the dashboard, and checks the head's proxy.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: ray-system
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8000
        - port: 8265

    # Prometheus.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus
      ports:
        - port: 8080 # Each node's metrics. The head's include this package's.
        - port: 44217 # The autoscaler's.
        - port: 44227 # The dashboard's.

    # Your own pods in this namespace. Add your ingress controller or gateway for port 8000.
    - from:
        - podSelector:
            matchLabels:
              ray-pg-resize/client: "true"
      ports:
        - port: 8000 # Serve's HTTP.
        - port: 8265 # The dashboard and job submission.
        - port: 10001 # Ray Client.
