# Kimi K3's text model on two workers of eight B300s, with a Qwen3 sliding-window DSpark draft.
# `pdserve plan examples/kimi-k3.yaml` sizes it.
# One Job downloads its 1.56 TB to a volume that every worker reads. Name a class that offers ReadWriteMany.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: kimi-k3
spec:
  model:
    uri: moonshotai/Kimi-K3
    architecture: kimi_k3
    maxContext: 262144
    cache: {size: 1600Gi, storageClassName: shared}
  speculative:
    method: dspark
    draft: RedHatAI/Kimi-K3-speculator.dspark
    blockSize: 8
    verify: static
  transfer:
    backend: mooncake
  device: cuda
  prefill:
    parallelism: {tp: 8}
    maxBatchTokens: 4096
    resources:
      limits: {nvidia.com/gpu: 8}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-B300-SXM6-AC}
  decode:
    parallelism: {tp: 8}
    maxBatchTokens: 1152  # 128 requests, each verifying 9 tokens
    resources:
      limits: {nvidia.com/gpu: 8}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-B300-SXM6-AC}
