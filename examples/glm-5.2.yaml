# GLM-5.2 with NVFP4 experts on two workers of four B200s: a pipelined prefill, and the checkpoint's MTP layer.
# `pdserve plan examples/glm-5.2.yaml` sizes it.
# One Job downloads its 465 GB to a volume that every worker reads. Name a class that offers ReadWriteMany.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: glm-52
spec:
  model:
    uri: nvidia/GLM-5.2-NVFP4
    architecture: glm_moe_dsa
    maxContext: 262144
    cache: {size: 500Gi, storageClassName: shared}
  speculative:
    method: mtp
    blockSize: 3
  transfer:
    backend: nixl
  device: cuda
  prefill:
    parallelism: {pp: 4}
    maxBatchTokens: 8192
    resources:
      limits: {nvidia.com/gpu: 4}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-B200}
  decode:
    parallelism: {tp: 4}
    maxBatchTokens: 1024  # 256 requests, each verifying 4 tokens
    resources:
      limits: {nvidia.com/gpu: 4}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-B200}
