# `tpurec serve` under KServe, a pod to each TPU host: kubectl apply -f examples/kserve.yaml
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: ranker
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    minReplicas: 2
    nodeSelector: # GKE's labels, for a host with four v6e chips
      cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
      cloud.google.com/gke-tpu-topology: 2x2
    containers:
      - name: kserve-container
        image: YOUR_IMAGE # with tpurec and its [tpu] and [serve] extras
        command: [tpurec, serve]
        args: [/mnt/models, --name, ranker, --host, 0.0.0.0, --port, "8000", --grpc-port, "8001"]
        env:
          - name: PROTOCOL
            value: v2
          # A claim is mounted at /mnt/models, so new versions appear there. KServe would copy a
          # bucket only once.
          - name: STORAGE_URI
            value: pvc://YOUR_CLAIM/ranker
        ports:
          - { name: http, containerPort: 8000, protocol: TCP }
          - { name: grpc, containerPort: 8001, protocol: TCP }
        resources: # KServe's own limits, where none are given, are too small for torch and JAX
          requests: { cpu: "8", memory: 64Gi, google.com/tpu: 4 }
          limits: { cpu: "8", memory: 64Gi, google.com/tpu: 4 }
        startupProbe: # allows 15 minutes to load the tables and compile
          httpGet: { path: /v2/health/ready, port: 8000 }
          periodSeconds: 5
          failureThreshold: 180
        readinessProbe:
          httpGet: { path: /v2/health/ready, port: 8000 }
          timeoutSeconds: 5
        livenessProbe:
          httpGet: { path: /v2/health/live, port: 8000 }
          timeoutSeconds: 5
        lifecycle:
          preStop: # so that the Service stops sending requests before SIGTERM comes
            exec: { command: [sleep, "5"] }
