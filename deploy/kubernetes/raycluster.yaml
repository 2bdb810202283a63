# A cluster for jobs that use resizable groups. It has not run on Kubernetes: see docs/reference/kubernetes.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rpg
spec:
  rayVersion: "2.61.0" # The image's RAY_VERSION.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2

  headGroupSpec:
    rayStartParams:
      # Work on the head could get the service killed for memory.
      num-cpus: "0"
      # networkpolicy.yaml allows each of these ports by its number.
      port: "6379"
      dashboard-host: "0.0.0.0"
      dashboard-port: "8265"
      ray-client-server-port: "10001"
      node-manager-port: "6701"
      object-manager-port: "6702"
      runtime-env-agent-port: "6703"
      dashboard-agent-grpc-port: "6704"
      dashboard-agent-listen-port: "52365"
      metrics-export-port: "8080"
      min-worker-port: "10002"
      max-worker-port: "19999"
    template:
      metadata:
        labels:
          app.kubernetes.io/part-of: ray-pg-resize
      spec:
        containers:
          - name: ray-head
            image: ray-pg-resize:local
            env:
              - {name: RAY_PG_RESIZE_PORT, value: "6710"}
              - {name: RAY_PG_RESIZE_BROKER_PORT, value: "6711"}
            # KubeRay makes the head's Kubernetes Service from this list.
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: rpg-service, containerPort: 6710}
              - {name: rpg-broker, containerPort: 6711}
              - {name: serve, containerPort: 8000}
              - {name: metrics, containerPort: 8080}
              - {name: dashboard, containerPort: 8265}
              - {name: client, containerPort: 10001}
              - {name: as-metrics, containerPort: 44217}
              - {name: dash-metrics, containerPort: 44227}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}

  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams:
        node-manager-port: "6701"
        object-manager-port: "6702"
        runtime-env-agent-port: "6703"
        dashboard-agent-grpc-port: "6704"
        dashboard-agent-listen-port: "52365"
        metrics-export-port: "8080"
        min-worker-port: "10002"
        max-worker-port: "19999"
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: ray-pg-resize
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: ray-pg-resize:local
              ports:
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
