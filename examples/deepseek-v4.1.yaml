# DeepSeek V4.1-Flash on two workers of four H200s, with the DSpark draft inside its checkpoint.
# `pdserve plan examples/deepseek-v4.1.yaml` sizes it.
# One Job downloads its 510 GB to a volume that every worker reads. Name a class that offers ReadWriteMany.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: deepseek-v41
spec:
  model:
    uri: deepseek-ai/DeepSeek-V4.1-Flash
    architecture: deepseek_v41
    cache: {size: 550Gi, storageClassName: shared}
  speculative:
    method: dspark
    blockSize: 5
    verify: static
  transfer:
    backend: mooncake
  device: cuda
  prefill:
    parallelism: {tp: 4}
    maxBatchTokens: 8192
    resources:
      # The Engram tables stay in host memory, and take 189 GiB.
      limits: {nvidia.com/gpu: 4, memory: 256Gi}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
  decode:
    parallelism: {tp: 4}
    maxBatchTokens: 1536  # 256 requests, each verifying 6 tokens
    resources:
      limits: {nvidia.com/gpu: 4, memory: 256Gi}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
