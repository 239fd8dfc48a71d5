# vLLM on GKE, a v6e chip to each replica, serving what `tpurec export` wrote for --model semantic:
#   kubectl apply -f examples/llm-d/model-server.yaml
apiVersion: v1
kind: ServiceAccount # give it roles/storage.objectViewer on the bucket, by Workload Identity
metadata:
  name: recommender
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: recommender
spec:
  replicas: 2
  selector:
    matchLabels: { app: recommender }
  template:
    metadata:
      labels: { app: recommender }
      annotations:
        gke-gcsfuse/volumes: "true" # the cluster needs the Cloud Storage FUSE CSI driver
    spec:
      serviceAccountName: recommender
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 1x1
      terminationGracePeriodSeconds: 45
      containers:
        - name: vllm
          image: docker.io/vllm/vllm-tpu:v0.27.0
          # On TPU, vLLM applies neither logprob_token_ids nor allowed_token_ids, so a client must
          # be able to ask for every token's log-probability. The limit is compiled in as a top-k,
          # which fails for -1 and for more than the vocabulary.
          command: [sh, -ec]
          args:
            - |
              tokens=$(python3 -c 'import json; print(json.load(open("/model/config.json"))["vocab_size"])')
              exec vllm serve /model --max-logprobs="$tokens" "$@"
            - sh
            - --served-model-name=recommender
            - --port=8000
            - --dtype=float32 # vLLM would cast to bfloat16, which reorders close items
            - --enable-prefix-caching
            - --shutdown-timeout=20
            - --disable-uvicorn-access-log
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "8", memory: 32Gi, google.com/tpu: 1 }
            limits: { memory: 32Gi, google.com/tpu: 1 }
          volumeMounts:
            - { name: model, mountPath: /model, readOnly: true }
          startupProbe: # allows 30 minutes to compile
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop: # so that the router stops sending requests before SIGTERM comes
              exec: { command: [sleep, "15"] }
      volumes:
        - name: model
          csi:
            driver: gcsfuse.csi.storage.gke.io
            readOnly: true
            volumeAttributes: # gs://YOUR_BUCKET/YOUR_EXPORT
              bucketName: YOUR_BUCKET
              mountOptions: implicit-dirs,only-dir=YOUR_EXPORT
