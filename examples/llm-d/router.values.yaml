# llm-d's chart makes the router, the InferencePool and the HTTPRoute from these values:
#   helm install recommender oci://ghcr.io/llm-d/charts/llm-d-router-gateway --version v0.10.0 \
#     -f examples/llm-d/router.values.yaml
provider:
  name: gke # adds the health check without which GKE's gateway answers 503
httpRoute:
  create: true
  inferenceGatewayName: recommender
router:
  modelServers:
    matchLabels: { app: recommender }
    targetPorts:
      - number: 8000
  epp:
    image: { tag: v0.10.0, pullPolicy: IfNotPresent }
    flags:
      allow-experimental-plugins: true # or the router refuses session-affinity-scorer and exits
    pluginsConfigFile: recommender.yaml
    pluginsCustomConfig:
      recommender.yaml: |
        apiVersion: llm-d.ai/v1alpha1
        kind: EndpointPickerConfig
        plugins:
          # This version's OpenAI parser answers 400 to a list of token-id prompts.
          - type: passthrough-parser
          # The prefix scorer needs that parser, and matches blocks of at least 64 tokens, so it
          # would miss any history under 22 items. Instead, a client returns to the replica that
          # has its history cached by sending back the x-session-token header of an answer.
          - type: session-affinity-scorer
          # Both read vLLM's gauges. Scorers that count in the router would log an error for each
          # unparsed request.
          - type: queue-scorer
          - type: running-requests-size-scorer
        requestHandler:
          parsers:
            - pluginRef: passthrough-parser
        schedulingProfiles:
          - name: default
            plugins: # a history is cheap to compute again, so a queue outweighs the cache
              - { pluginRef: queue-scorer, weight: 4 }
              - { pluginRef: session-affinity-scorer, weight: 2 }
              - { pluginRef: running-requests-size-scorer, weight: 1 }
