# The address that clients call: kubectl apply -f examples/llm-d/gateway.yaml
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: recommender
spec:
  # Internal, since nothing here checks who calls. The region needs a proxy-only subnet.
  gatewayClassName: gke-l7-rilb
  listeners:
    - { name: http, protocol: HTTP, port: 80 }
