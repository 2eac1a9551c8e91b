# Qwen3-235B-A22B in FP8 on one node of eight H200s: four prefill and four decode.
# `pdserve plan examples/qwen3-235b.yaml` sizes it.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: qwen3-235b
spec:
  model:
    uri: Qwen/Qwen3-235B-A22B-Instruct-2507-FP8
    architecture: qwen3_moe
    cache: {size: 300Gi, storageClassName: shared}
  device: cuda
  prefill:
    parallelism: {tp: 4}
    maxBatchTokens: 8192
    resources:
      limits: {nvidia.com/gpu: 4}
  decode:
    parallelism: {tp: 4, ep: 4}
    resources:
      limits: {nvidia.com/gpu: 4}
