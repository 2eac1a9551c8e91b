# Qwen3.5-35B-A3B in FP8 on one GPU of 80 GB, with the checkpoint's MTP layer.
# `pdserve plan examples/qwen3.5-35b.yaml` sizes it.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: qwen35-35b
spec:
  topology: colocated
  model:
    uri: Qwen/Qwen3.5-35B-A3B-FP8
    architecture: qwen3_5_moe
  speculative:
    method: mtp
    blockSize: 3
  device: cuda
  decode:
    resources:
      limits: {nvidia.com/gpu: 1}
