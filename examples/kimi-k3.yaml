# Kimi K3's text model on two workers of eight B300s, with a Qwen3 sliding-window DSpark draft.
# `pdserve plan examples/kimi-k3.yaml` sizes it.
# Each pod downloads 1.56 TB onto its node's disk. With a model.volume, leave out ephemeral-storage.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: kimi-k3
spec:
  model:
    uri: moonshotai/Kimi-K3
    architecture: kimi_k3
    maxContext: 262144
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
      requests: {ephemeral-storage: 1600Gi}
      limits: {nvidia.com/gpu: 8}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-B300-SXM6-AC}
  decode:
    parallelism: {tp: 8}
    maxBatchTokens: 1152  # 128 requests, each verifying 9 tokens
    resources:
      requests: {ephemeral-storage: 1600Gi}
      limits: {nvidia.com/gpu: 8}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-B300-SXM6-AC}
