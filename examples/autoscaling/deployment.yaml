# Neither role sets `replicas`, so the pools demo-prefill and demo-decode belong to an autoscaler.
# Apply this with keda.yaml or with hpa.yaml, and not with both. Or use neither, and add
# `autoscaling: {maxGPUs: 8}` to the spec, so that the operator sizes the pools.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: demo
spec:
  model:
    uri: HuggingFaceTB/SmolLM2-135M-Instruct
    architecture: llama
  prefill:
    resources:
      requests: {cpu: 2, memory: 2Gi}
  decode:
    kvCacheTokens: 32768
    resources:
      requests: {cpu: 2, memory: 2Gi}
  router:
    resources:
      requests: {cpu: 1}
